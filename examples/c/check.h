/* What the examples do about a failure. */

#include <farlane.h>
#include <stdio.h>
#include <stdlib.h>

static inline void check(farlane_status status) {
    if (status != FARLANE_OK) {
        fprintf(stderr, "%s\n", farlane_error());
        exit(1);
    }
}
