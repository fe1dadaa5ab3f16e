/* Prints what a library answers to right and wrong calls, so that two libraries can be compared. */
#include <limits.h>

#include "check.h"

#define SHOW(call) show(#call, (long)(call))
#define LENGTH(array) (sizeof(array) / sizeof *(array))

static void show(const char *what, long result)
{
    printf("%s: %ld %s\n", what, result, result < 0 ? zmq_strerror(errno) : "");
}

static void show_option(void *socket, int option)
{
    const size_t sizes[] = {1, 4, 8, 32, 41, 300};
    for (size_t i = 0; i < LENGTH(sizes); i++) {
        unsigned char value[300];
        size_t size = sizes[i];
        if (zmq_getsockopt(socket, option, value, &size) != 0)
            printf(" E%d", errno);
        else
            for (size_t at = 0; at < size; at++)
                printf(at ? "%02x" : " %02x", option == ZMQ_FD ? 0 : value[at]);
    }
}

static void try_value(void *socket, int type, int option, const void *value, size_t size, int which)
{
    printf("type %d option %d value %d:", type, option, which);
    printf(" %d;", zmq_setsockopt(socket, option, value, size) ? errno : 0);
    show_option(socket, option);
    printf(" mechanism %d\n", get(socket, ZMQ_MECHANISM));
}

static void try_option(void *context, int type, int option)
{
    const int numbers[] = {-2, -1, 0, 1, 2, 250, 6553600, INT_MAX};
    const int64_t wide = 77;
    const char *texts[] = {"", "lo", "10.1.0.0/16", "rq:rM>}U?@Lns47E1%kR.o@n%FcmmsL/@{H8]yf7"};
    /* Four bytes that are no text would do as a name for libzmq, which never looks at them. */
    int is_name = option == ZMQ_ZAP_DOMAIN || option == ZMQ_SOCKS_PROXY || option == ZMQ_BINDTODEVICE;
    void *socket = zmq_socket(context, type);
    int which = 0;
    for (size_t i = 0; !is_name && i < LENGTH(numbers); i++)
        try_value(socket, type, option, &numbers[i], sizeof *numbers, which++);
    if (!is_name)
        try_value(socket, type, option, &wide, sizeof wide, which++);
    for (size_t i = 0; i < LENGTH(texts); i++)
        try_value(socket, type, option, texts[i], strlen(texts[i]), which++);
    try_value(socket, type, option, NULL, 0, which);
    zmq_close(socket);
}

static void try_endpoints(void *context)
{
    const char *endpoints[] = {
        "", "tcp", "tcp://", "://x", "tcp://127.0.0.1", "tcp://127.0.0.1:x", "tcp://*:*",
        "tcp://127.0.0.1:5555", "tcp://lo:5556", "tcp://192.0.2.1:5555", "tcp://eth77:5557",
        "udp://127.0.0.1:5555", "smoke://x", "ipc://", "ipc://none/x", "ipc://x", "ipc://@x",
        "inproc://", "inproc://x",
    };
    for (size_t i = 0; i < LENGTH(endpoints); i++) {
        void *binder = zmq_socket(context, ZMQ_PULL), *connecter = zmq_socket(context, ZMQ_PULL);
        printf("\"%s\"\n", endpoints[i]);
        SHOW(zmq_disconnect(connecter, endpoints[i]));
        SHOW(zmq_bind(binder, endpoints[i]));
        SHOW(zmq_bind(binder, endpoints[i]));
        if (!strchr(endpoints[i], '*'))
            SHOW(zmq_connect(connecter, endpoints[i]));
        zmq_close(binder);
        zmq_close(connecter);
    }
}

static void try_calls(void *context, int type)
{
    void *socket = zmq_socket(context, type);
    printf("type %d\n", type);
    SHOW(get(socket, ZMQ_EVENTS));
    SHOW(zmq_recv(socket, NULL, 0, ZMQ_DONTWAIT));
    SHOW(zmq_send(socket, "peer", 4, ZMQ_DONTWAIT | ZMQ_SNDMORE));
    SHOW(zmq_socket_monitor(socket, "tcp://127.0.0.1:5555", 0));
    SHOW(zmq_socket_monitor(socket, "events", 0));
    SHOW(zmq_ctx_get(socket, ZMQ_IO_THREADS));
    zmq_close(socket);
}

static void try_context(void)
{
    const int values[] = {-1, 0, 5};
    /* From 10 on, one is a draft and the rest are not options. */
    const int options[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 11, ZMQ_IPV6, ZMQ_BLOCKY};
    void *context = zmq_ctx_new();
    for (size_t i = 0; i < LENGTH(options); i++)
        for (size_t j = 0; j < LENGTH(values); j++) {
            printf("option %d value %d\n", options[i], values[j]);
            SHOW(zmq_ctx_set(context, options[i], values[j]));
            SHOW(zmq_ctx_get(context, options[i]));
        }
    zmq_ctx_term(context);

    void *socket = zmq_socket(context = zmq_init(0), ZMQ_DEALER);
    int value = 0;
    SHOW(zmq_bind(socket, "tcp://127.0.0.1:*"));
    SHOW(zmq_bind(socket, "inproc://x"));
    SHOW(zmq_ctx_shutdown(context));
    SHOW(zmq_socket(context, ZMQ_PAIR) ? 0 : -1);
    SHOW(zmq_setsockopt(socket, ZMQ_LINGER, &value, sizeof value));
    SHOW(zmq_recv(socket, NULL, 0, 0));
    SHOW(zmq_setsockopt(socket, ZMQ_LINGER, &value, sizeof value));
    SHOW(zmq_connect(socket, "inproc://y"));
    SHOW(zmq_close(socket));
    SHOW(zmq_ctx_term(context));
    SHOW(zmq_ctx_term(NULL));
    SHOW(zmq_close(NULL));
    SHOW(zmq_poll(NULL, -1, 0));
    SHOW(zmq_poll(NULL, 1, 0));
    SHOW(zmq_proxy(NULL, NULL, NULL));
}

int main(void)
{
    void *context = zmq_ctx_new();
    zmq_ctx_set(context, ZMQ_MAX_SOCKETS, 4096);
    for (int type = ZMQ_PAIR; type <= ZMQ_STREAM; type++) {
        try_calls(context, type);
        for (int option = 0; option <= ZMQ_BINDTODEVICE; option++) {
            int is_gssapi = (option >= ZMQ_GSSAPI_SERVER && option <= ZMQ_GSSAPI_PLAINTEXT)
                            || option == ZMQ_GSSAPI_PRINCIPAL_NAMETYPE
                            || option == ZMQ_GSSAPI_SERVICE_PRINCIPAL_NAMETYPE;
            /* A REP inherits these in libzmq, where they only break it. */
            int is_routers = option == ZMQ_ROUTER_MANDATORY || option == ZMQ_ROUTER_RAW
                             || option == ZMQ_PROBE_ROUTER || option == ZMQ_CONNECT_ROUTING_ID;
            if (!is_gssapi && !(is_routers && type == ZMQ_REP))
                try_option(context, type, option);
        }
    }
    try_endpoints(context);
    try_context();
    return 0;
}
