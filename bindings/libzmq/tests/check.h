/* What the tests in C share. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zmq.h>

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: %s (%s)\n", __FILE__, __LINE__, #condition,                    \
                    zmq_strerror(errno));                                                          \
            _exit(1);                                                                              \
        }                                                                                          \
    } while (0)

#define FAILS(call, number) CHECK((call) == -1 && errno == (number))

/* Long enough for a busy machine. */
enum { PATIENCE = 30000 };

static inline void set(void *socket, int option, int value)
{
    CHECK(zmq_setsockopt(socket, option, &value, sizeof value) == 0);
}

static inline int get(void *socket, int option)
{
    int value;
    size_t size = sizeof value;
    CHECK(zmq_getsockopt(socket, option, &value, &size) == 0);
    return value;
}

static inline void *open_socket(void *context, int type)
{
    void *socket = zmq_socket(context, type);
    CHECK(socket);
    set(socket, ZMQ_RCVTIMEO, PATIENCE);
    set(socket, ZMQ_SNDTIMEO, PATIENCE);
    return socket;
}

static inline void *bound(void *context, int type, const char *endpoint)
{
    void *socket = open_socket(context, type);
    CHECK(zmq_bind(socket, endpoint) == 0);
    return socket;
}

static inline void *connected(void *context, int type, const char *endpoint)
{
    void *socket = open_socket(context, type);
    CHECK(zmq_connect(socket, endpoint) == 0);
    return socket;
}

static inline void say(void *socket, const char *text)
{
    CHECK(zmq_send(socket, text, strlen(text), 0) == (int)strlen(text));
}

static inline void hear(void *socket, const char *text)
{
    char heard[256];
    CHECK(zmq_recv(socket, heard, sizeof heard, 0) == (int)strlen(text));
    CHECK(memcmp(heard, text, strlen(text)) == 0);
}
