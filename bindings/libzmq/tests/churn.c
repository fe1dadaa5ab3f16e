/* churn ROUNDS: opens, uses and closes everything, for valgrind to watch. */
#include <dirent.h>

#include "check.h"

static const char *endpoints[] = {"inproc://churn", "ipc://churn", "tcp://127.0.0.1:5555"};
static const size_t sizes[] = {0, 20, 300, 5000, 100000};

static void release(void *data, void *hint) { (void)hint, free(data); }

static void tick(int id, void *count) { (void)id, ++*(int *)count; }

static void pass_messages(void *from, void *to)
{
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        zmq_msg_t lent, own, copy;
        CHECK(zmq_msg_init_data(&lent, calloc(sizes[i] + 1, 1), sizes[i], release, NULL) == 0);
        CHECK(zmq_msg_init_size(&own, sizes[i]) == 0 && zmq_msg_init(&copy) == 0);
        memset(zmq_msg_data(&own), 7, sizes[i]);
        CHECK(zmq_msg_copy(&copy, &own) == 0);
        CHECK(zmq_msg_send(&lent, from, ZMQ_SNDMORE) >= 0 && zmq_msg_send(&own, from, 0) >= 0);

        void *poller = zmq_poller_new();
        zmq_poller_event_t event;
        CHECK(zmq_poller_add(poller, to, NULL, ZMQ_POLLIN) == 0);
        CHECK(zmq_poller_wait(poller, &event, PATIENCE) == 0 && zmq_poller_destroy(&poller) == 0);

        CHECK(zmq_msg_recv(&lent, to, 0) >= 0 && zmq_msg_recv(&own, to, 0) == (int)sizes[i]);
        CHECK(memcmp(zmq_msg_data(&own), zmq_msg_data(&copy), sizes[i]) == 0);
        CHECK(zmq_msg_move(&copy, &lent) == 0);
        CHECK(zmq_msg_close(&lent) == 0 && zmq_msg_close(&own) == 0 && zmq_msg_close(&copy) == 0);
    }
}

static void use_pair(void *context, const char *endpoint, int sender, int receiver, int is_secret)
{
    void *from = open_socket(context, sender), *to = open_socket(context, receiver);
    CHECK(zmq_socket_monitor(to, "inproc://events", ZMQ_EVENT_ALL) == 0);
    void *reader = connected(context, ZMQ_PAIR, "inproc://events");
    if (is_secret) {
        char public_key[41], secret_key[41];
        CHECK(zmq_curve_keypair(public_key, secret_key) == 0);
        set(to, ZMQ_CURVE_SERVER, 1);
        CHECK(zmq_setsockopt(to, ZMQ_CURVE_SECRETKEY, secret_key, 41) == 0);
        CHECK(zmq_setsockopt(from, ZMQ_CURVE_SECRETKEY, secret_key, 41) == 0);
        CHECK(zmq_setsockopt(from, ZMQ_CURVE_PUBLICKEY, public_key, 41) == 0);
        CHECK(zmq_setsockopt(from, ZMQ_CURVE_SERVERKEY, public_key, 41) == 0);
    }
    CHECK(zmq_bind(to, endpoint) == 0 && zmq_connect(from, endpoint) == 0);
    if (receiver == ZMQ_SUB) {
        CHECK(zmq_setsockopt(to, ZMQ_SUBSCRIBE, "", 0) == 0);
        hear(from, "\1");
    }
    CHECK(get(to, ZMQ_FD) >= 0);
    pass_messages(from, to);
    set(from, ZMQ_LINGER, 0);
    say(from, "never read");
    CHECK(zmq_close(from) == 0 && zmq_close(to) == 0 && zmq_close(reader) == 0);
}

static void run_proxy(void *argument)
{
    void **sockets = argument;
    CHECK(zmq_proxy_steerable(sockets[0], sockets[1], NULL, sockets[2]) == 0);
}

static void use_proxy(void *context)
{
    void *sockets[] = {
        bound(context, ZMQ_ROUTER, "inproc://front"),
        bound(context, ZMQ_DEALER, "inproc://back"),
        bound(context, ZMQ_PAIR, "inproc://control"),
        connected(context, ZMQ_PAIR, "inproc://control"),
        connected(context, ZMQ_REQ, "inproc://front"),
        connected(context, ZMQ_REP, "inproc://back"),
        connected(context, ZMQ_PUSH, "inproc://nobody"),
    };
    say(sockets[6], "never read");
    say(sockets[4], "request");
    void *thread = zmq_threadstart(run_proxy, sockets);
    hear(sockets[5], "request");
    say(sockets[3], "TERMINATE");
    zmq_threadclose(thread);
    for (size_t i = 0; i < sizeof sockets / sizeof *sockets; i++)
        CHECK(zmq_close(sockets[i]) == 0);
}

static void use_helpers(void)
{
    int ticks = 0;
    void *timers = zmq_timers_new(), *counter = zmq_atomic_counter_new();
    CHECK(zmq_timers_add(timers, 0, tick, &ticks) > 0 && zmq_timers_execute(timers) == 0);
    CHECK(ticks == 1 && zmq_timers_destroy(&timers) == 0);
    zmq_atomic_counter_destroy(&counter);
    zmq_stopwatch_stop(zmq_stopwatch_start());
}

static int descriptors(void)
{
    int count = 0;
    DIR *directory = opendir("/proc/self/fd");
    while (readdir(directory))
        count++;
    return closedir(directory), count;
}

int main(int count, char **arguments)
{
    int before = descriptors();
    for (int round = 0; count == 2 && round < atoi(arguments[1]); round++) {
        void *context = zmq_ctx_new();
        for (size_t i = 0; i < sizeof endpoints / sizeof *endpoints; i++) {
            use_pair(context, endpoints[i], ZMQ_PUSH, ZMQ_PULL, 0);
            use_pair(context, endpoints[i], ZMQ_XPUB, ZMQ_SUB, 0);
            use_pair(context, endpoints[i], ZMQ_DEALER, ZMQ_DEALER, 1);
        }
        use_proxy(context);
        use_helpers();
        CHECK(zmq_ctx_term(context) == 0 && descriptors() == before);
    }
    return count != 2;
}
