/* Older programs look here for what is now in zmq.h. */
#include "zmq.h"
