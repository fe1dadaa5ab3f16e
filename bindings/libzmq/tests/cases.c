/* cases NAME: what libzmq's own tests leave out. */
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "check.h"

#define TCP "tcp://127.0.0.1:5555"

enum { LARGE = 1 << 20 };

static void *context;

static void await(pid_t child)
{
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void every_20_ms(void (*handler)(int))
{
    struct sigaction action = {.sa_handler = handler, .sa_flags = SA_RESTART};
    struct itimerval times = {{0, 20000}, {0, 20000}};
    CHECK(sigaction(SIGALRM, &action, NULL) == 0 && setitimer(ITIMER_REAL, &times, NULL) == 0);
}

static void do_nothing(int signal) { (void)signal; }

static void a_signal_ends_every_wait(void)
{
    void *pull = bound(context, ZMQ_PULL, TCP), *push = bound(context, ZMQ_PUSH, "ipc://jobs");
    zmq_pollitem_t item = {pull, 0, ZMQ_POLLIN, 0};
    every_20_ms(do_nothing);
    FAILS(zmq_recv(pull, NULL, 0, 0), EINTR);
    FAILS(zmq_send(push, "", 0, 0), EINTR);
    FAILS(zmq_poll(&item, 1, -1), EINTR);
    FAILS(zmq_poll(NULL, 0, PATIENCE), EINTR);
    FAILS(zmq_proxy(pull, push, NULL), EINTR);
    FAILS(zmq_ctx_term(context), EINTR);
    CHECK(zmq_close(pull) == 0 && zmq_close(push) == 0 && zmq_ctx_term(context) == 0);
}

static void a_stop_and_a_continue_end_no_wait(void)
{
    pid_t child = fork();
    if (child == 0) {
        hear(bound(context, ZMQ_PULL, TCP), "awake");
        exit(0);
    }
    for (int i = 0; i < 10; i++)
        CHECK(usleep(20000) == 0 && kill(child, i % 2 ? SIGCONT : SIGSTOP) == 0);
    say(connected(context, ZMQ_PUSH, TCP), "awake");
    await(child);
}

static void trickle(void *socket)
{
    while (zmq_send(socket, "", 0, 0) == 0)
        usleep(10);
}

static void one_signal_ends_a_busy_proxy(void)
{
    void *pull = bound(context, ZMQ_PULL, TCP), *pub = open_socket(context, ZMQ_PUB);
    zmq_threadstart(trickle, connected(context, ZMQ_PUSH, TCP));
    struct itimerval once = {{0, 0}, {0, 100000}};
    signal(SIGALRM, do_nothing);
    for (int i = 0; i < 5; i++) {
        CHECK(setitimer(ITIMER_REAL, &once, NULL) == 0);
        FAILS(zmq_proxy(pull, pub, NULL), EINTR);
    }
}

static void a_sender_can_finish_before_its_receiver_reads(void)
{
    enum { COUNT = 20000 };
    pid_t child = fork();
    if (child == 0) {
        void *push = connected(context, ZMQ_PUSH, "ipc://jobs");
        for (int i = 0; i < COUNT; i++)
            say(push, "a small result");
        exit(zmq_close(push) != 0 || zmq_ctx_term(context) != 0);
    }
    void *pull = bound(context, ZMQ_PULL, "ipc://jobs");
    await(child);
    for (int i = 0; i < COUNT; i++)
        hear(pull, "a small result");
    CHECK(zmq_close(pull) == 0 && unlink("jobs") == 0);
}

static void a_monitor_lasts_while_its_socket_lingers(void)
{
    void *push = open_socket(context, ZMQ_PUSH);
    int events = ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_MONITOR_STOPPED;
    CHECK(zmq_socket_monitor(push, "inproc://events", events) == 0 && zmq_connect(push, TCP) == 0);
    void *reader = connected(context, ZMQ_PAIR, "inproc://events");
    say(push, "late");
    CHECK(zmq_close(push) == 0);
    hear(bound(context, ZMQ_PULL, TCP), "late");
    uint16_t event;
    CHECK(zmq_recv(reader, &event, 2, 0) == 6 && event == ZMQ_EVENT_HANDSHAKE_SUCCEEDED);
    hear(reader, TCP);
    CHECK(zmq_recv(reader, &event, 2, 0) == 6 && event == ZMQ_EVENT_MONITOR_STOPPED);
}

static void *waiting_socket;

static void close_and_exit(int signal)
{
    (void)signal;
    _exit(zmq_close(waiting_socket) != 0 || zmq_ctx_term(context) != 0);
}

static void a_signal_handler_may_close_everything(void)
{
    waiting_socket = bound(context, ZMQ_PULL, TCP);
    every_20_ms(close_and_exit);
    zmq_recv(waiting_socket, NULL, 0, 0);
    CHECK(!"the handler has ended the process");
}

static void *wait_for_the_end(void *socket)
{
    while (zmq_recv(socket, NULL, 0, 0) == -1 && errno == EBUSY)
        continue;
    CHECK(errno == ETERM);
    return NULL;
}

static void a_socket_that_is_closed_while_it_waits_goes_when_the_wait_ends(void)
{
    void *dealer = connected(context, ZMQ_DEALER, TCP);
    say(dealer, "for nobody");
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, wait_for_the_end, dealer) == 0);
    int value;
    size_t size = sizeof value;
    do
        usleep(50000);
    while (zmq_getsockopt(dealer, ZMQ_SNDHWM, &value, &size) == 0);
    CHECK(errno == EBUSY && get(dealer, ZMQ_TYPE) == ZMQ_DEALER);
    set(dealer, ZMQ_LINGER, 0);
    CHECK(zmq_close(dealer) == 0);
    FAILS(zmq_close(dealer), ENOTSOCK);
    CHECK(zmq_ctx_term(context) == 0 && pthread_join(thread, NULL) == 0);
    FAILS(zmq_getsockopt(dealer, ZMQ_TYPE, &value, &size), ENOTSOCK);
}

static void a_forked_child_cannot_harm_its_parents_sockets(void)
{
    void *pull = bound(context, ZMQ_PULL, "ipc://jobs");
    void *push = connected(context, ZMQ_PUSH, "ipc://jobs");
    CHECK(zmq_socket_monitor(pull, "inproc://events", ZMQ_EVENT_ALL) == 0);
    say(push, "first");
    hear(pull, "first");
    say(push, "second");
    pid_t child = fork();
    if (child == 0) {
        FAILS(zmq_recv(pull, NULL, 0, 0), ETERM);
        FAILS(zmq_send(push, "", 0, 0), ETERM);
        FAILS(zmq_unbind(pull, "ipc://jobs"), ETERM);
        CHECK(zmq_close(pull) == 0 && zmq_close(push) == 0);
        /* It may go on with the same context. */
        void *own = connected(context, ZMQ_PUSH, "ipc://jobs");
        say(own, "child");
        exit(zmq_close(own) != 0 || zmq_ctx_term(context) != 0);
    }
    await(child);
    char first[8];
    CHECK(zmq_recv(pull, first, sizeof first, 0) > 0);
    hear(pull, first[0] == 's' ? "child" : "second");
    say(connected(context, ZMQ_PUSH, "ipc://jobs"), "the file is still there");
    hear(pull, "the file is still there");
}

static void *answer_once(void *socket)
{
    hear(socket, "ping");
    say(socket, "pong");
    return NULL;
}

static void a_socket_moves_between_threads(void)
{
    void *rep = bound(context, ZMQ_REP, TCP), *req = connected(context, ZMQ_REQ, TCP);
    for (int turn = 0; turn < 200; turn++) {
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, answer_once, rep) == 0);
        say(req, "ping");
        hear(req, "pong");
        CHECK(pthread_join(thread, NULL) == 0);
    }
}

/* Waits as an event loop does: on the descriptor, and only once ZMQ_EVENTS has said no. */
static void await_event(void *socket, int event)
{
    struct pollfd descriptor = {get(socket, ZMQ_FD), POLLIN, 0};
    while (!(get(socket, ZMQ_EVENTS) & event))
        CHECK(poll(&descriptor, 1, PATIENCE) == 1);
}

static void the_descriptor_tells_of_every_change_and_then_rests(void)
{
    enum { COUNT = 20000 };
    pid_t child = fork();
    void *socket = open_socket(context, child ? ZMQ_PULL : ZMQ_PUSH);
    set(socket, ZMQ_SNDHWM, 3);
    set(socket, ZMQ_RCVHWM, 3);
    CHECK((child ? zmq_bind : zmq_connect)(socket, TCP) == 0);
    for (int number = 0, heard; number < COUNT; number++) {
        if (number % (child ? 701 : 997) == 0)
            usleep(3000);
        await_event(socket, child ? ZMQ_POLLIN : ZMQ_POLLOUT);
        if (child)
            CHECK(zmq_recv(socket, &heard, sizeof heard, ZMQ_DONTWAIT) > 0 && heard == number);
        else
            CHECK(zmq_send(socket, &number, sizeof number, ZMQ_DONTWAIT) > 0);
    }
    if (!child)
        exit(zmq_close(socket) != 0 || zmq_ctx_term(context) != 0);
    await(child);
    struct pollfd descriptor = {get(socket, ZMQ_FD), POLLIN, 0};
    for (int wakes = 0; get(socket, ZMQ_EVENTS) == 0 && poll(&descriptor, 1, 200) == 1; wakes++)
        CHECK(wakes < 10);
}

static atomic_int releases;

static void release(void *data, void *hint)
{
    CHECK(hint == &releases);
    memset(data, 0, LARGE);
    free(data);
    releases++;
}

static void each_subscriber_may_write_on_its_own_message(void)
{
    void *pub = bound(context, ZMQ_XPUB, TCP), *subs[2];
    set(pub, ZMQ_XPUB_VERBOSE, 1);
    for (int i = 0; i < 2; i++) {
        subs[i] = connected(context, ZMQ_SUB, TCP);
        CHECK(zmq_setsockopt(subs[i], ZMQ_SUBSCRIBE, "", 0) == 0);
        hear(pub, "\1");
    }
    zmq_msg_t message;
    void *bytes = memset(malloc(LARGE), 'a', LARGE);
    CHECK(zmq_msg_init_data(&message, bytes, LARGE, release, &releases) == 0);
    CHECK(zmq_msg_send(&message, pub, 0) == LARGE && zmq_msg_size(&message) == 0);
    for (int i = 0; i < 2; i++) {
        CHECK(zmq_msg_recv(&message, subs[i], 0) == LARGE);
        char *data = zmq_msg_data(&message);
        CHECK(data[0] == 'a' && memcmp(data, data + 1, LARGE - 1) == 0);
        CHECK(strcmp(zmq_msg_gets(&message, "Peer-Address"), "127.0.0.1") == 0);
        memset(data, 'b', LARGE);
        CHECK(zmq_close(subs[i]) == 0);
    }
    CHECK(zmq_msg_close(&message) == 0 && zmq_close(pub) == 0 && zmq_ctx_term(context) == 0);
    CHECK(releases == 1);
    FAILS(zmq_msg_close(&message), EFAULT);
}

static void a_closed_message_still_says_that_it_had_more(void)
{
    void *pull = bound(context, ZMQ_PULL, TCP), *push = connected(context, ZMQ_PUSH, TCP);
    CHECK(zmq_send(push, "first", 5, ZMQ_SNDMORE) == 5);
    say(push, "last");
    for (int more = 1; more >= 0; more--) {
        zmq_msg_t part;
        CHECK(zmq_msg_init(&part) == 0 && zmq_msg_recv(&part, pull, 0) > 0);
        CHECK(zmq_msg_close(&part) == 0);
        CHECK(zmq_msg_more(&part) == more && zmq_msg_get(&part, ZMQ_MORE) == more);
    }
}

static void a_poll_may_name_a_socket_twice(void)
{
    void *left = bound(context, ZMQ_PAIR, "inproc://pair");
    say(connected(context, ZMQ_PAIR, "inproc://pair"), "hello");
    zmq_pollitem_t items[] = {{left, 0, ZMQ_POLLIN, 0},
                              {NULL, -1, ZMQ_POLLIN, ZMQ_POLLIN},
                              {left, 0, ZMQ_POLLOUT, 0},
                              {NULL, STDOUT_FILENO, ZMQ_POLLOUT, 0}};
    CHECK(zmq_poll(items, 4, PATIENCE) == 3);
    CHECK(items[0].revents == ZMQ_POLLIN && items[1].revents == 0);
    CHECK(items[2].revents == ZMQ_POLLOUT && items[3].revents == ZMQ_POLLOUT);
}

static void a_monitor_keeps_events_for_a_reader_that_comes_late(void)
{
    void *pull = open_socket(context, ZMQ_PULL);
    CHECK(zmq_socket_monitor(pull, "inproc://events", ZMQ_EVENT_ALL) == 0);
    CHECK(zmq_bind(pull, TCP) == 0);
    void *reader = connected(context, ZMQ_PAIR, "inproc://events");
    uint16_t event;
    CHECK(zmq_recv(reader, &event, sizeof event, 0) == 6 && event == ZMQ_EVENT_LISTENING);
    hear(reader, TCP);
    CHECK(zmq_socket_monitor(pull, NULL, 0) == 0);
    CHECK(zmq_recv(reader, &event, sizeof event, 0) == 6 && event == ZMQ_EVENT_MONITOR_STOPPED);
}

static void a_raw_router_speaks_plain_tcp(void)
{
    void *router = open_socket(context, ZMQ_ROUTER), *client = connected(context, ZMQ_STREAM, TCP);
    set(router, ZMQ_ROUTER_RAW, 1);
    CHECK(zmq_bind(router, TCP) == 0 && get(router, ZMQ_TYPE) == ZMQ_ROUTER);
    char id[256];
    int size = zmq_recv(client, id, sizeof id, 0);
    hear(client, "");
    CHECK(zmq_send(client, id, size, ZMQ_SNDMORE) == size);
    say(client, "GET /");
    for (int i = 0; i < 2; i++) {
        CHECK(zmq_recv(router, id, sizeof id, 0) > 0);
        hear(router, i ? "GET /" : "");
    }
}

static void what_is_absent_says_so(void)
{
    const char *features[] = {"pgm", "norm", "tipc", "vmci", "WS", "WSS", "gssapi", "draft"};
    for (size_t i = 0; i < sizeof features / sizeof *features; i++)
        CHECK(!zmq_has(features[i]));
    CHECK(zmq_has("ipc") && zmq_has("curve"));
    void *pub = open_socket(context, ZMQ_PUB);
    FAILS(zmq_connect(pub, "epgm://lo;239.0.0.1:5555"), EPROTONOSUPPORT);
    FAILS(zmq_bind(pub, "tipc://{5560,0,0}"), EPROTONOSUPPORT);
    FAILS(zmq_bind(pub, "ws://127.0.0.1:5555"), EPROTONOSUPPORT);
    int on = 1;
    FAILS(zmq_setsockopt(pub, ZMQ_GSSAPI_SERVER, &on, sizeof on), EINVAL);
    FAILS(zmq_setsockopt(pub, ZMQ_ZAP_ENFORCE_DOMAIN, &on, sizeof on), EINVAL);
    CHECK(!zmq_socket(context, ZMQ_STREAM + 1) && errno == EINVAL);
}

static void all_the_sockets_of_a_context_fit_the_usual_descriptor_limit(void)
{
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    limit.rlim_cur = 1024;
    CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
    for (int i = 0; i < ZMQ_MAX_SOCKETS_DFLT; i++)
        CHECK(get(open_socket(context, ZMQ_DEALER), ZMQ_FD) >= 0);
    CHECK(!zmq_socket(context, ZMQ_DEALER) && errno == EMFILE);
}

static long switches(void)
{
    struct rusage usage;
    CHECK(getrusage(RUSAGE_SELF, &usage) == 0);
    return usage.ru_nvcsw;
}

static void idle_sockets_never_wake(void)
{
    void *pull = bound(context, ZMQ_PULL, TCP);
    for (int i = 0; i < 10; i++) {
        say(connected(context, ZMQ_PUSH, TCP), "hello");
        hear(pull, "hello");
    }
    /* Buffers are given back in the first seconds. After that, only this thread's wait is left. */
    set(pull, ZMQ_RCVTIMEO, 1500);
    for (long tries = 0, before = 0; switches() - before > 3; tries++) {
        CHECK(tries < 10);
        before = switches();
        FAILS(zmq_recv(pull, NULL, 0, 0), EAGAIN);
    }
}

static int ticks[2];

static void cancel_both(int id, void *timers)
{
    ticks[id - 1]++;
    CHECK(zmq_timers_cancel(timers, 1) == 0 && zmq_timers_cancel(timers, 2) == 0);
}

static void a_timer_may_cancel_timers(void)
{
    void *timers = zmq_timers_new();
    for (int id = 1; id <= 2; id++)
        CHECK(zmq_timers_add(timers, 0, cancel_both, timers) == id);
    CHECK(zmq_timers_add(timers, SIZE_MAX, cancel_both, timers) == 3);
    CHECK(zmq_timers_execute(timers) == 0 && ticks[0] == 1 && ticks[1] == 0);
    CHECK(zmq_timers_timeout(timers) > PATIENCE && zmq_timers_destroy(&timers) == 0 && !timers);
}

#define CASE(name) {#name, name}

static const struct {
    const char *name;
    void (*run)(void);
} cases[] = {
    CASE(a_signal_ends_every_wait),
    CASE(a_stop_and_a_continue_end_no_wait),
    CASE(one_signal_ends_a_busy_proxy),
    CASE(a_sender_can_finish_before_its_receiver_reads),
    CASE(a_monitor_lasts_while_its_socket_lingers),
    CASE(a_signal_handler_may_close_everything),
    CASE(a_socket_that_is_closed_while_it_waits_goes_when_the_wait_ends),
    CASE(a_forked_child_cannot_harm_its_parents_sockets),
    CASE(a_socket_moves_between_threads),
    CASE(the_descriptor_tells_of_every_change_and_then_rests),
    CASE(each_subscriber_may_write_on_its_own_message),
    CASE(a_closed_message_still_says_that_it_had_more),
    CASE(a_poll_may_name_a_socket_twice),
    CASE(a_monitor_keeps_events_for_a_reader_that_comes_late),
    CASE(a_raw_router_speaks_plain_tcp),
    CASE(what_is_absent_says_so),
    CASE(all_the_sockets_of_a_context_fit_the_usual_descriptor_limit),
    CASE(idle_sockets_never_wake),
    CASE(a_timer_may_cancel_timers),
};

int main(int count, char **arguments)
{
    context = zmq_ctx_new();
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        if (count == 2 && strcmp(arguments[1], cases[i].name) == 0)
            return cases[i].run(), 0;
    return 2;
}
