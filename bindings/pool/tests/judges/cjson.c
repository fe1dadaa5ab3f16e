/* A document of cJSON, which is a shared library that its own CMake files build. */

#include <cJSON.h>

#include "judge.h"

static void *create(void) { return cJSON_Parse("{\"title\": \"caf\\u00e9\", \"rows\": []}"); }

static void extend(void *document)
{
    cJSON *rows = cJSON_GetObjectItem(document, "rows");
    for (int step = 0; step < 1500; step++) {
        char text[80];
        unsigned id = below(1000), choice = below(5);
        int place = (int)below((unsigned)cJSON_GetArraySize(rows) + 1);
        snprintf(text, sizeof text, "{\"id\": %u, \"tags\": [\"t%u\", null, 1.5]}", id, id % 7);
        cJSON *row = cJSON_GetArrayItem(rows, place);
        if (!row || choice < 2)
            cJSON_InsertItemInArray(rows, place, cJSON_Parse(text));
        else if (choice == 2)
            cJSON_DeleteItemFromArray(rows, place);
        else if (choice == 3)
            cJSON_AddItemToArray(rows, cJSON_Duplicate(row, 1));
        else /* Both of these stay the program's own constants. */
            cJSON_AddItemToObjectCS(row, "note", cJSON_CreateStringReference("a literal"));
    }
}

static void describe(void *document)
{
    char *text = cJSON_Print(document);
    mix_text(text);
    cJSON_free(text);
    show("cJSON");
}
