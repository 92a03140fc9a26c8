/* The Python process beside the program (bridge.py): starting it, and talking to it.
 *
 * It is a process, so that any Python serves, with or without a libpython, and so that the
 * program's sanitizers, signal handlers and own Python never meet it. It ends when its sockets
 * close, which is when the program ends. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shim.h"

enum { ANSWER, READ, WRITE };
enum { MESSAGES = 4, MESSAGE_BYTES = 1024 };
/* The descriptors on which Python finds its ends of `connections` and `posts`. */
enum { CONNECTIONS = 3, POSTS = 4 };

static const char *const LOST = "opwire's Python process has ended; see its standard error";

static pthread_once_t once = PTHREAD_ONCE_INIT;
/* Why no call can be made, or null. */
static const char *_Atomic error_state;
static int connections = -1, posts = -1;
static pthread_mutex_t posts_lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic int64_t epoch;
/* Holds the thread's own socket, plus 1. */
static pthread_key_t own_socket;
/* Several, since a program's error handler may make a call that fails before it prints. */
static _Thread_local char messages[MESSAGES][MESSAGE_BYTES];
static _Thread_local unsigned latest;

const char *aclGetRecentErrMsg(void) { return messages[latest]; }

static char *next_message(void) { return messages[latest = (latest + 1) % MESSAGES]; }

int64_t opw_epoch(void) { return error_state ? -1 : epoch; }

int opw_refuse(int status, const char *function, const char *reason) {
    snprintf(next_message(), MESSAGE_BYTES, "%s: %s", function, reason);
    return status;
}

static void close_socket(void *held) { close((int)(intptr_t)held - 1); }

static void leave_to_parent(void) {
    error_state = "the device belongs to the parent process; fork before the first call, or exec";
    close(connections);
    close(posts);
    /* Or the child's own child would close whichever files have those numbers by then. */
    connections = posts = -1;
}

/* Clear of those that Python's ends go to, and of a standard stream that the program lacks. */
static int renumbered(int descriptor) {
    int higher = fcntl(descriptor, F_DUPFD_CLOEXEC, POSTS + 1);
    close(descriptor);
    return higher;
}

/* Returns our end. On failure, both are -1. */
static int open_pair(int *theirs) {
    int pair[2];
    *theirs = -1;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair)) return -1;
    int ours = renumbered(pair[0]);
    if (ours < 0) close(pair[1]);
    else if ((*theirs = renumbered(pair[1])) < 0) close(ours);
    return *theirs < 0 ? -1 : ours;
}

static int spawn(char *python, int their_connections, int their_posts) {
    /* A grandchild does the work, so that a program can wait for all its children. */
    char *script = "import os\n"
                   "if os.fork(): os._exit(0)\n"
                   "from opwire.aclnn.toolkit.bridge import main\n"
                   "main('" OPW_FINGERPRINT "')";
    char *command[] = {python, "-P", "-c", script, NULL};
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, their_connections, CONNECTIONS);
    posix_spawn_file_actions_adddup2(&files, their_posts, POSTS);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    /* In a group of its own, it outlives a Ctrl-C that the program handles. */
    posix_spawnattr_t options;
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_init(&options);
    posix_spawnattr_setsigmask(&options, &none);
    posix_spawnattr_setflags(&options, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);
    pid_t child;
    int error = posix_spawn(&child, python, &files, &options, command, environ);
    posix_spawnattr_destroy(&options);
    posix_spawn_file_actions_destroy(&files);
    if (!error) TEMP_FAILURE_RETRY(waitpid(child, NULL, 0));
    return error;
}

static void start(void) {
    static char reason[512];
    char *python = secure_getenv("OPWIRE_PYTHON");
    if (!python || !*python) {
        error_state = "this program uses opwire's toolkit; start it with `opwire run ./program`";
        /* Most programs print only the status. */
        fprintf(stderr, "opwire: %s\n", error_state);
        return;
    }
    int their_connections, their_posts;
    connections = open_pair(&their_connections);
    posts = open_pair(&their_posts);
    int error = their_connections < 0 || their_posts < 0 ? errno : 0;
    if (!error) error = pthread_key_create(&own_socket, close_socket);
    if (!error) error = spawn(python, their_connections, their_posts);
    close(their_connections);
    close(their_posts);
    pthread_atfork(NULL, NULL, leave_to_parent);
    if (error) {
        snprintf(reason, sizeof reason, "cannot start %s: %s", python, strerror(error));
        error_state = reason;
    }
}

static bool hand_over(int descriptor) {
    union {
        struct cmsghdr header;
        char room[CMSG_SPACE(sizeof(int))];
    } control;
    memset(&control, 0, sizeof control);
    control.header.cmsg_len = CMSG_LEN(sizeof(int));
    control.header.cmsg_level = SOL_SOCKET;
    control.header.cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(&control.header), &descriptor, sizeof descriptor);
    struct iovec byte = {"", 1};
    struct msghdr note = {.msg_iov = &byte, .msg_iovlen = 1,
                          .msg_control = &control, .msg_controllen = sizeof control};
    return TEMP_FAILURE_RETRY(sendmsg(connections, &note, MSG_NOSIGNAL)) == 1;
}

/* This thread's socket, or -1. */
static int connect_thread(void) {
    int ours = (int)(intptr_t)pthread_getspecific(own_socket) - 1, theirs;
    if (ours >= 0) return ours;
    ours = open_pair(&theirs);
    bool is_open = theirs >= 0 && hand_over(theirs);
    close(theirs);
    if (is_open && !pthread_setspecific(own_socket, (void *)(intptr_t)(ours + 1))) return ours;
    close(ours);
    return -1;
}

/* Returns how many of the bytes did not move. */
static size_t move(int socket, int direction, void *data, size_t size) {
    for (char *at = data; size;) {
        errno = 0;
        ssize_t moved = TEMP_FAILURE_RETRY(direction == READ ? send(socket, at, size, MSG_NOSIGNAL)
                                                             : recv(socket, at, size, 0));
        if (moved <= 0) break;
        at += moved;
        size -= (size_t)moved;
    }
    return size;
}

static bool send_all(int socket, void *data, size_t size) {
    return !move(socket, READ, data, size);
}

static bool receive_all(int socket, void *data, size_t size) {
    return !move(socket, WRITE, data, size);
}

/* The kernel reads or writes the program's memory, so a bad pointer is an error and no crash. */
static bool share_memory(int socket, const opw_reply *order) {
    int direction = (int)order->kind;
    size_t left = move(socket, direction, (void *)order->values[0].integer, (size_t)order->length);
    int64_t is_whole = !left;
    if (left && errno != EFAULT) return false;
    while (left) {
        char filler[4096] = {0};
        size_t piece = left < sizeof filler ? left : sizeof filler;
        if (move(socket, direction, filler, piece)) return false;
        left -= piece;
    }
    return send_all(socket, &is_whole, sizeof is_whole);
}

/* About a tenth of a millisecond. */
enum { POLLING_TURNS = 200 };

static bool send_request(int socket, int64_t *words, size_t count) {
    words[0] = (int64_t)((count - 1) * sizeof *words);
    return send_all(socket, words, count * sizeof *words);
}

/* Sleeping and being woken takes as long as most answers do. */
static void poll_briefly(int socket) {
    struct pollfd watched = {socket, POLLIN, 0};
    for (int turn = 0; turn < POLLING_TURNS && !poll(&watched, 1, 0); turn++) sched_yield();
}

static bool await_answer(int socket, opw_reply *reply) {
    poll_briefly(socket);
    while (receive_all(socket, reply, sizeof *reply)) {
        if (reply->kind != ANSWER) {
            if (!share_memory(socket, reply)) return false;
            continue;
        }
        for (int64_t known = epoch; known < reply->epoch;)
            atomic_compare_exchange_weak(&epoch, &known, reply->epoch);
        if (!reply->status) return true;
        size_t length = (size_t)reply->length;
        if (length >= MESSAGE_BYTES) return false;
        char *message = next_message();
        message[length] = '\0';
        return receive_all(socket, message, length);
    }
    return false;
}

static int give_up(const char *function, const int64_t *words, const char *reason) {
    bool is_operator = words[1] < 0;
    return opw_refuse(is_operator ? ACLNN_ERR_RUNTIME_ERROR : ACL_ERROR_INTERNAL_ERROR, function,
                      reason);
}

static int lose(const char *function, const int64_t *words) {
    error_state = LOST;
    return give_up(function, words, LOST);
}

static int fail_to_connect(const char *function, const int64_t *words) {
    return give_up(function, words, errno == EPIPE ? LOST : strerror(errno));
}

int opw_ask(const char *function, int64_t *words, size_t count, opw_reply *reply) {
    pthread_once(&once, start);
    if (error_state) return give_up(function, words, error_state);
    int socket = connect_thread();
    if (socket < 0) return fail_to_connect(function, words);
    if (send_request(socket, words, count) && await_answer(socket, reply))
        return (int)reply->status;
    return lose(function, words);
}

int opw_post(const char *function, int64_t *words, size_t count) {
    /* Python takes posts on the connections' threads, and all the others may have ended. */
    if (connect_thread() < 0) return fail_to_connect(function, words);
    pthread_mutex_lock(&posts_lock);
    bool is_sent = send_request(posts, words, count);
    pthread_mutex_unlock(&posts_lock);
    return is_sent ? ACLNN_SUCCESS : lose(function, words);
}
