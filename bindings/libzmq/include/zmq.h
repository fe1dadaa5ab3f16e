/* The C interface of libzmq 4.3, as farlane provides it.
 *
 * Unless it says otherwise here, a call that fails gives -1 or NULL and sets errno. Times are in
 * milliseconds, and -1 is for ever. A socket belongs to one thread at a time.
 */
#ifndef FARLANE_ZMQ_H
#define FARLANE_ZMQ_H

#include <errno.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Versions and errors ---- */

#define ZMQ_VERSION_MAJOR 4
#define ZMQ_VERSION_MINOR 3
#define ZMQ_VERSION_PATCH 4
#define ZMQ_MAKE_VERSION(major, minor, patch) (10000 * (major) + 100 * (minor) + (patch))
#define ZMQ_VERSION ZMQ_MAKE_VERSION(ZMQ_VERSION_MAJOR, ZMQ_VERSION_MINOR, ZMQ_VERSION_PATCH)

#define ZMQ_DEFINED_STDINT 1
#define ZMQ_HAS_CAPABILITIES 1
#define ZMQ_HAVE_TIMERS

#define ZMQ_HAUSNUMERO 156384712
#define EFSM (ZMQ_HAUSNUMERO + 51)           /* a REQ or REP is out of turn */
#define ENOCOMPATPROTO (ZMQ_HAUSNUMERO + 52) /* the transport does not suit the socket */
#define ETERM (ZMQ_HAUSNUMERO + 53)          /* the context has been shut down */
#define EMTHREAD (ZMQ_HAUSNUMERO + 54)       /* the context was given no I/O thread */

void zmq_version(int *major, int *minor, int *patch);
int zmq_has(const char *capability); /* 1 for "ipc" and "curve", else 0 */
int zmq_errno(void);
const char *zmq_strerror(int number);

/* ---- Contexts ---- */

#define ZMQ_IO_THREADS 1
#define ZMQ_MAX_SOCKETS 2
#define ZMQ_SOCKET_LIMIT 3    /* get only */
#define ZMQ_THREAD_PRIORITY 3 /* set only */
#define ZMQ_THREAD_SCHED_POLICY 4
#define ZMQ_MAX_MSGSZ 5
#define ZMQ_MSG_T_SIZE 6
#define ZMQ_THREAD_AFFINITY_CPU_ADD 7
#define ZMQ_THREAD_AFFINITY_CPU_REMOVE 8
#define ZMQ_THREAD_NAME_PREFIX 9
#define ZMQ_BLOCKY 70

#define ZMQ_IO_THREADS_DFLT 1
#define ZMQ_MAX_SOCKETS_DFLT 1023
#define ZMQ_THREAD_PRIORITY_DFLT -1
#define ZMQ_THREAD_SCHED_POLICY_DFLT -1

void *zmq_ctx_new(void);
int zmq_ctx_set(void *context, int option, int value);
int zmq_ctx_get(void *context, int option);
/* Makes every call on its sockets fail with ETERM. */
int zmq_ctx_shutdown(void *context);
/* Does that, waits until they are closed and have lingered, and frees it. Repeat it on EINTR. */
int zmq_ctx_term(void *context);

/* ---- Messages ---- */

typedef struct zmq_msg_t {
    unsigned char _[64] __attribute__((aligned(sizeof(void *))));
} zmq_msg_t;

/* Called once, on any thread, when the bytes are no longer needed. */
typedef void(zmq_free_fn)(void *data, void *hint);

#define ZMQ_MORE 1
#define ZMQ_SRCFD 2
#define ZMQ_SHARED 3

int zmq_msg_init(zmq_msg_t *message);
int zmq_msg_init_size(zmq_msg_t *message, size_t size);
int zmq_msg_init_data(zmq_msg_t *message, void *data, size_t size, zmq_free_fn *release,
                      void *hint);
int zmq_msg_close(zmq_msg_t *message);
int zmq_msg_move(zmq_msg_t *target, zmq_msg_t *source);
int zmq_msg_copy(zmq_msg_t *target, zmq_msg_t *source); /* they may then share their bytes */
void *zmq_msg_data(zmq_msg_t *message);
size_t zmq_msg_size(const zmq_msg_t *message);
int zmq_msg_more(const zmq_msg_t *message);
int zmq_msg_get(const zmq_msg_t *message, int property);
int zmq_msg_set(zmq_msg_t *message, int property, int value);
/* "Peer-Address", "User-Id", "Socket-Type", or other metadata. It lasts as long as the message. */
const char *zmq_msg_gets(const zmq_msg_t *message, const char *property);

/* ---- Sockets ---- */

#define ZMQ_PAIR 0
#define ZMQ_PUB 1
#define ZMQ_SUB 2
#define ZMQ_REQ 3
#define ZMQ_REP 4
#define ZMQ_DEALER 5
#define ZMQ_ROUTER 6
#define ZMQ_PULL 7
#define ZMQ_PUSH 8
#define ZMQ_XPUB 9
#define ZMQ_XSUB 10
#define ZMQ_STREAM 11

void *zmq_socket(void *context, int type);
int zmq_close(void *socket);
int zmq_bind(void *socket, const char *endpoint);
int zmq_unbind(void *socket, const char *endpoint);
int zmq_connect(void *socket, const char *endpoint);
int zmq_disconnect(void *socket, const char *endpoint);

#define ZMQ_DONTWAIT 1
#define ZMQ_SNDMORE 2

/* Each gives the size of the part, up to INT_MAX. zmq_recv cuts off what does not fit. */
int zmq_send(void *socket, const void *bytes, size_t size, int flags);
int zmq_send_const(void *socket, const void *lasting_bytes, size_t size, int flags);
int zmq_msg_send(zmq_msg_t *message, void *socket, int flags);
int zmq_recv(void *socket, void *bytes, size_t size, int flags);
int zmq_msg_recv(zmq_msg_t *message, void *socket, int flags);

/* ---- Options of a socket ---- */

int zmq_setsockopt(void *socket, int option, const void *value, size_t size);
int zmq_getsockopt(void *socket, int option, void *value, size_t *size);

/* What it is, and can do now. ZMQ_FD tells of a change once: read ZMQ_EVENTS before each wait. */
#define ZMQ_RCVMORE 13
#define ZMQ_FD 14
#define ZMQ_EVENTS 15
#define ZMQ_TYPE 16
#define ZMQ_LAST_ENDPOINT 32
#define ZMQ_THREAD_SAFE 81

/* Queues and waits */
#define ZMQ_LINGER 17
#define ZMQ_MAXMSGSIZE 22
#define ZMQ_SNDHWM 23
#define ZMQ_RCVHWM 24
#define ZMQ_RCVTIMEO 27
#define ZMQ_SNDTIMEO 28
#define ZMQ_IMMEDIATE 39
#define ZMQ_CONFLATE 54

/* Routing */
#define ZMQ_ROUTING_ID 5
#define ZMQ_ROUTER_MANDATORY 33
#define ZMQ_ROUTER_RAW 41
#define ZMQ_PROBE_ROUTER 51
#define ZMQ_REQ_CORRELATE 52
#define ZMQ_REQ_RELAXED 53
#define ZMQ_ROUTER_HANDOVER 56
#define ZMQ_CONNECT_ROUTING_ID 61
#define ZMQ_STREAM_NOTIFY 73

/* Topics */
#define ZMQ_SUBSCRIBE 6
#define ZMQ_UNSUBSCRIBE 7
#define ZMQ_XPUB_VERBOSE 40
#define ZMQ_XPUB_NODROP 69
#define ZMQ_XPUB_MANUAL 71
#define ZMQ_XPUB_WELCOME_MSG 72
#define ZMQ_INVERT_MATCHING 74
#define ZMQ_XPUB_VERBOSER 78

/* Connections */
#define ZMQ_RECONNECT_IVL 18
#define ZMQ_RECONNECT_IVL_MAX 21
#define ZMQ_HANDSHAKE_IVL 66
#define ZMQ_SOCKS_PROXY 68
#define ZMQ_HEARTBEAT_IVL 75
#define ZMQ_HEARTBEAT_TTL 76
#define ZMQ_HEARTBEAT_TIMEOUT 77
#define ZMQ_CONNECT_TIMEOUT 79

/* The kernel's sockets */
#define ZMQ_SNDBUF 11
#define ZMQ_RCVBUF 12
#define ZMQ_BACKLOG 19
#define ZMQ_TCP_KEEPALIVE 34
#define ZMQ_TCP_KEEPALIVE_CNT 35
#define ZMQ_TCP_KEEPALIVE_IDLE 36
#define ZMQ_TCP_KEEPALIVE_INTVL 37
#define ZMQ_IPV6 42
#define ZMQ_TOS 57
#define ZMQ_TCP_MAXRT 80
#define ZMQ_USE_FD 89
#define ZMQ_BINDTODEVICE 92

/* Who is admitted */
#define ZMQ_TCP_ACCEPT_FILTER 38
#define ZMQ_MECHANISM 43
#define ZMQ_PLAIN_SERVER 44
#define ZMQ_PLAIN_USERNAME 45
#define ZMQ_PLAIN_PASSWORD 46
#define ZMQ_CURVE_SERVER 47
#define ZMQ_CURVE_PUBLICKEY 48
#define ZMQ_CURVE_SECRETKEY 49
#define ZMQ_CURVE_SERVERKEY 50
#define ZMQ_ZAP_DOMAIN 55
#define ZMQ_IPC_FILTER_PID 58
#define ZMQ_IPC_FILTER_UID 59
#define ZMQ_IPC_FILTER_GID 60

/* The values of ZMQ_MECHANISM */
#define ZMQ_NULL 0
#define ZMQ_PLAIN 1
#define ZMQ_CURVE 2
#define ZMQ_GSSAPI 3

/* Hints for I/O threads and multicast, of which there are none. They are kept and do nothing. */
#define ZMQ_AFFINITY 4
#define ZMQ_RATE 8
#define ZMQ_RECOVERY_IVL 9
#define ZMQ_MULTICAST_HOPS 25
#define ZMQ_MULTICAST_MAXTPDU 84

/* For what is absent. Such an option fails with EINVAL. */
#define ZMQ_GSSAPI_SERVER 62
#define ZMQ_GSSAPI_PRINCIPAL 63
#define ZMQ_GSSAPI_SERVICE_PRINCIPAL 64
#define ZMQ_GSSAPI_PLAINTEXT 65
#define ZMQ_GSSAPI_PRINCIPAL_NAMETYPE 90
#define ZMQ_GSSAPI_SERVICE_PRINCIPAL_NAMETYPE 91
#define ZMQ_GSSAPI_NT_HOSTBASED 0
#define ZMQ_GSSAPI_NT_USER_NAME 1
#define ZMQ_GSSAPI_NT_KRB5_PRINCIPAL 2
#define ZMQ_VMCI_BUFFER_SIZE 85
#define ZMQ_VMCI_BUFFER_MIN_SIZE 86
#define ZMQ_VMCI_BUFFER_MAX_SIZE 87
#define ZMQ_VMCI_CONNECT_TIMEOUT 88
#define ZMQ_GROUP_MAX_LENGTH 255

/* ---- Monitors ---- */

/* Binds a PAIR to an inproc endpoint, or stops if that is NULL. An event has two parts: 16 bits of
 * its kind with 32 of its value, and then the endpoint that it concerns. */
int zmq_socket_monitor(void *socket, const char *endpoint, int events);

#define ZMQ_EVENT_CONNECTED 0x1
#define ZMQ_EVENT_CONNECT_DELAYED 0x2
#define ZMQ_EVENT_CONNECT_RETRIED 0x4
#define ZMQ_EVENT_LISTENING 0x8
#define ZMQ_EVENT_BIND_FAILED 0x10
#define ZMQ_EVENT_ACCEPTED 0x20
#define ZMQ_EVENT_ACCEPT_FAILED 0x40
#define ZMQ_EVENT_CLOSED 0x80
#define ZMQ_EVENT_CLOSE_FAILED 0x100
#define ZMQ_EVENT_DISCONNECTED 0x200
#define ZMQ_EVENT_MONITOR_STOPPED 0x400
#define ZMQ_EVENT_HANDSHAKE_FAILED_NO_DETAIL 0x800
#define ZMQ_EVENT_HANDSHAKE_SUCCEEDED 0x1000
#define ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL 0x2000
#define ZMQ_EVENT_HANDSHAKE_FAILED_AUTH 0x4000
#define ZMQ_EVENT_ALL 0xffff

/* The values of ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL */
#define ZMQ_PROTOCOL_ERROR_ZMTP_UNSPECIFIED 0x10000000
#define ZMQ_PROTOCOL_ERROR_ZMTP_UNEXPECTED_COMMAND 0x10000001
#define ZMQ_PROTOCOL_ERROR_ZMTP_INVALID_SEQUENCE 0x10000002
#define ZMQ_PROTOCOL_ERROR_ZMTP_KEY_EXCHANGE 0x10000003
#define ZMQ_PROTOCOL_ERROR_ZMTP_MALFORMED_COMMAND_UNSPECIFIED 0x10000011
#define ZMQ_PROTOCOL_ERROR_ZMTP_MALFORMED_COMMAND_MESSAGE 0x10000012
#define ZMQ_PROTOCOL_ERROR_ZMTP_MALFORMED_COMMAND_HELLO 0x10000013
#define ZMQ_PROTOCOL_ERROR_ZMTP_MALFORMED_COMMAND_INITIATE 0x10000014
#define ZMQ_PROTOCOL_ERROR_ZMTP_MALFORMED_COMMAND_ERROR 0x10000015
#define ZMQ_PROTOCOL_ERROR_ZMTP_MALFORMED_COMMAND_READY 0x10000016
#define ZMQ_PROTOCOL_ERROR_ZMTP_MALFORMED_COMMAND_WELCOME 0x10000017
#define ZMQ_PROTOCOL_ERROR_ZMTP_INVALID_METADATA 0x10000018
#define ZMQ_PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC 0x11000001
#define ZMQ_PROTOCOL_ERROR_ZMTP_MECHANISM_MISMATCH 0x11000002
#define ZMQ_PROTOCOL_ERROR_ZAP_UNSPECIFIED 0x20000000
#define ZMQ_PROTOCOL_ERROR_ZAP_MALFORMED_REPLY 0x20000001
#define ZMQ_PROTOCOL_ERROR_ZAP_BAD_REQUEST_ID 0x20000002
#define ZMQ_PROTOCOL_ERROR_ZAP_BAD_VERSION 0x20000003
#define ZMQ_PROTOCOL_ERROR_ZAP_INVALID_STATUS_CODE 0x20000004
#define ZMQ_PROTOCOL_ERROR_ZAP_INVALID_METADATA 0x20000005
#define ZMQ_PROTOCOL_ERROR_WS_UNSPECIFIED 0x30000000

/* ---- Waiting for several ---- */

#define ZMQ_POLLIN 1
#define ZMQ_POLLOUT 2
#define ZMQ_POLLERR 4
#define ZMQ_POLLPRI 8
#define ZMQ_POLLITEMS_DFLT 16

typedef int zmq_fd_t;

typedef struct zmq_pollitem_t {
    void *socket; /* or NULL, for fd */
    zmq_fd_t fd;
    short events;
    short revents;
} zmq_pollitem_t;

/* Gives how many items are ready. */
int zmq_poll(zmq_pollitem_t *items, int count, long timeout);

/* Passes messages both ways until the context ends. Either of the last two may be NULL. The control
 * socket takes PAUSE, RESUME, STATISTICS and TERMINATE, which alone makes it give 0. */
int zmq_proxy(void *front, void *back, void *capture);
int zmq_proxy_steerable(void *front, void *back, void *capture, void *control);

/* ---- Timers, which repeat, and run only in zmq_timers_execute ---- */

typedef void(zmq_timer_fn)(int id, void *argument);

void *zmq_timers_new(void);
int zmq_timers_destroy(void **timers);
int zmq_timers_add(void *timers, size_t interval, zmq_timer_fn handler, void *argument);
int zmq_timers_cancel(void *timers, int id);
int zmq_timers_set_interval(void *timers, int id, size_t interval);
int zmq_timers_reset(void *timers, int id);
long zmq_timers_timeout(void *timers);
int zmq_timers_execute(void *timers);

/* ---- Keys ---- */

/* Four bytes are five characters, and text ends with a zero. So a key takes 41 bytes as text. */
char *zmq_z85_encode(char *text, const uint8_t *bytes, size_t size);
uint8_t *zmq_z85_decode(uint8_t *bytes, const char *text);
int zmq_curve_keypair(char *public_key, char *secret_key);
int zmq_curve_public(char *public_key, const char *secret_key);

/* ---- Counters, stopwatches and threads ---- */

void *zmq_atomic_counter_new(void);
void zmq_atomic_counter_destroy(void **counter);
void zmq_atomic_counter_set(void *counter, int value);
int zmq_atomic_counter_value(void *counter);
int zmq_atomic_counter_inc(void *counter); /* gives the value before */
int zmq_atomic_counter_dec(void *counter); /* gives 0 if it is now 0, else 1 */

void *zmq_stopwatch_start(void);
unsigned long zmq_stopwatch_intermediate(void *stopwatch); /* microseconds */
unsigned long zmq_stopwatch_stop(void *stopwatch);         /* likewise, and frees it */
void zmq_sleep(int seconds);

typedef void(zmq_thread_fn)(void *argument);

void *zmq_threadstart(zmq_thread_fn *work, void *argument);
void zmq_threadclose(void *thread); /* waits for it */

/* ---- Older names and calls ---- */

#define ZMQ_XREQ ZMQ_DEALER
#define ZMQ_XREP ZMQ_ROUTER
#define ZMQ_NOBLOCK ZMQ_DONTWAIT
#define ZMQ_IDENTITY ZMQ_ROUTING_ID
#define ZMQ_CONNECT_RID ZMQ_CONNECT_ROUTING_ID
#define ZMQ_DELAY_ATTACH_ON_CONNECT ZMQ_IMMEDIATE
#define ZMQ_FAIL_UNROUTABLE ZMQ_ROUTER_MANDATORY
#define ZMQ_ROUTER_BEHAVIOR ZMQ_ROUTER_MANDATORY
#define ZMQ_IPV4ONLY 31
#define ZMQ_STREAMER 1
#define ZMQ_FORWARDER 2
#define ZMQ_QUEUE 3

struct iovec;

void *zmq_init(int io_threads);
int zmq_term(void *context);
int zmq_ctx_destroy(void *context);
int zmq_device(int type, void *front, void *back);
int zmq_sendmsg(void *socket, zmq_msg_t *message, int flags);
int zmq_recvmsg(void *socket, zmq_msg_t *message, int flags);
int zmq_sendiov(void *socket, struct iovec *parts, size_t count, int flags);
int zmq_recviov(void *socket, struct iovec *parts, size_t *count, int flags); /* free() each */

/* ---- Of the draft interface, the pollers ---- */

#ifdef ZMQ_BUILD_DRAFT_API
#define ZMQ_HAVE_POLLER

#define ZMQ_ZAP_ENFORCE_DOMAIN 93 /* it can only be 0 */
#define ZMQ_LOOPBACK_FASTPATH 94  /* a hint for Windows */
#define ZMQ_MULTICAST_LOOP 96     /* a hint for multicast */

typedef struct zmq_poller_event_t {
    void *socket;
    zmq_fd_t fd;
    void *user_data;
    short events;
} zmq_poller_event_t;

void *zmq_poller_new(void);
int zmq_poller_destroy(void **poller);
int zmq_poller_size(void *poller);
int zmq_poller_add(void *poller, void *socket, void *user_data, short events);
int zmq_poller_modify(void *poller, void *socket, short events);
int zmq_poller_remove(void *poller, void *socket);
int zmq_poller_add_fd(void *poller, zmq_fd_t fd, void *user_data, short events);
int zmq_poller_modify_fd(void *poller, zmq_fd_t fd, short events);
int zmq_poller_remove_fd(void *poller, zmq_fd_t fd);
/* These fail with EAGAIN when the time is up. The second gives how many events it has filled in. */
int zmq_poller_wait(void *poller, zmq_poller_event_t *event, long timeout);
int zmq_poller_wait_all(void *poller, zmq_poller_event_t *events, int room, long timeout);
int zmq_poller_fd(void *poller, zmq_fd_t *fd); /* EINVAL: only draft sockets give a poller one */

int zmq_msg_init_buffer(zmq_msg_t *message, const void *bytes, size_t size);
#endif

#ifdef __cplusplus
}
#endif

#endif
