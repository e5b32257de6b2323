/* One HTTP connection: a libcurl easy handle, and a multi handle that runs it in steps.
 *
 * plugins/_http/connection.py states the contract. libcurl's callbacks run without the GIL,
 * and touch no Python object. One thread uses a connection at a time, except for `wake`.
 */

#include "native.h"

#include "libcurl.h"

#include <fcntl.h>
#include <structmember.h>
#include <sys/socket.h>
#include <unistd.h>

/* For all the headers of one request's replies. The fallback has the same limit. */
#define MAX_HEAD (256 * 1024)
/* libcurl keeps a buffer of this size for sending, so only an upload gets a large one. */
#define SMALL_SEND_BUFFER (16 * 1024L)
#define LARGE_SEND_BUFFER (128 * 1024L)
/* While at least this much of a body is still to come, the kernel wakes us only once half of this
 * much has arrived. The other half allows for what libcurl and OpenSSL have read ahead. */
#define LONG_REST (512 * 1024)
/* libcurl may try several addresses at once. */
#define MAX_SOCKETS 16
/* The most connections that `advance_any` runs at once. */
#define MAX_TOGETHER 256
/* It cannot tell what a connection that is being set up waits for, so it polls those this often. */
#define SETUP_POLL_MILLISECONDS 1

typedef struct {
    char *data;
    Py_ssize_t size, capacity;
} Buffer;

typedef struct {
    PyObject_HEAD
    void *easy, *multi;
    PyObject *authorities;
    unsigned fork_count;
    /* A call on this connection has released the GIL. */
    bool busy;
    atomic_bool woken;
    int sockets[MAX_SOCKETS], socket_count;
    bool looking_up;

    /* The request. */
    struct curl_slist *headers;
    Py_buffer *pieces;
    Py_ssize_t piece_count, piece, piece_offset;
    bool repeatable, added, paused;

    /* The reply. Its body goes to `target` while there is one, and otherwise to `held`. */
    Buffer head, held;
    int64_t length, received;
    Py_ssize_t enough;
    bool body_taken;
    Target *target;
    int64_t offset;

    char done, sent;
    int code;
    long proxy_status;
    long long travelled;
    const char *own_error;
    char error[CURL_ERROR_SIZE];
} Connection;

/* `expected` is how large the buffer will probably become. */
static bool append(Buffer *buffer, const char *data, size_t size, Py_ssize_t expected)
{
    Py_ssize_t needed = buffer->size + (Py_ssize_t)size;
    if (needed > buffer->capacity) {
        Py_ssize_t capacity = needed <= expected ? expected : Py_MAX(needed, 2 * buffer->capacity);
        char *grown = realloc(buffer->data, (size_t)capacity);
        if (!grown)
            return false;
        buffer->data = grown;
        buffer->capacity = capacity;
    }
    if (size)
        memcpy(buffer->data + buffer->size, data, size);
    buffer->size = needed;
    return true;
}

static void discard(Buffer *buffer)
{
    free(buffer->data);
    *buffer = (Buffer){0};
}

/* libcurl's callbacks. */

static size_t on_header(char *data, size_t Py_UNUSED(one), size_t size, void *context)
{
    Connection *self = context;
    self->travelled += (long long)size;
    if ((size_t)self->head.size + size > MAX_HEAD) {
        self->own_error = "the reply's headers are too long";
        return 0;
    }
    return append(&self->head, data, size, 1000) ? size : 0;
}

/* Whether the body has just begun, and is known to be too long to be held whole. */
static bool awaits_target(Connection *self)
{
    return self->held.size && !self->body_taken && self->length > self->enough;
}

static bool hold(Connection *self, const char *data, size_t size)
{
    if (!self->held.size)
        curl.easy_getinfo(self->easy, CURLINFO_CONTENT_LENGTH_DOWNLOAD_T, &self->length);
    bool fits = 0 < self->length && self->length <= self->enough;
    return append(&self->held, data, size, fits ? (Py_ssize_t)self->length : 0);
}

static size_t on_body(char *data, size_t Py_UNUSED(one), size_t size, void *context)
{
    Connection *self = context;
    if (self->target) {
        if (!target_store(self->target, self->offset, data, (int64_t)size))
            return 0;
        self->offset += (int64_t)size;
    } else if (awaits_target(self)) {
        /* Pause until there is a target. libcurl would go on for up to ten more reads, and bytes
         * that are held are copied twice. */
        self->paused = true;
        return CURL_WRITEFUNC_PAUSE;
    } else if (!hold(self, data, size)) {
        return 0;
    }
    self->received += (int64_t)size;
    self->travelled += (long long)size;
    return size;
}

static size_t on_upload(char *out, size_t Py_UNUSED(one), size_t room, void *context)
{
    Connection *self = context;
    size_t count = 0;
    while (count < room && self->piece < self->piece_count) {
        Py_buffer *piece = &self->pieces[self->piece];
        size_t size = Py_MIN(room - count, (size_t)(piece->len - self->piece_offset));
        if (size)
            memcpy(out + count, (char *)piece->buf + self->piece_offset, size);
        count += size;
        self->piece_offset += (Py_ssize_t)size;
        if (self->piece_offset == piece->len) {
            self->piece++;
            self->piece_offset = 0;
        }
    }
    self->travelled += (long long)count;
    return count;
}

static void set_looking_up(Connection *self, bool looking_up)
{
    if (self->looking_up != looking_up)
        gate_count_lookups(looking_up ? 1 : -1);
    self->looking_up = looking_up;
}

static int on_lookup(void *Py_UNUSED(resolver), void *Py_UNUSED(reserved), void *context)
{
    set_looking_up(context, true);
    return 0;
}

static int on_open_socket(void *context, int Py_UNUSED(purpose), struct curl_sockaddr *address)
{
    Connection *self = context;
    set_looking_up(self, false);
    if (self->socket_count == MAX_SOCKETS)
        return -1;
#ifdef SOCK_CLOEXEC
    int descriptor = socket(address->family, address->socktype | SOCK_CLOEXEC, address->protocol);
#else
    int descriptor = socket(address->family, address->socktype, address->protocol);
    fcntl(descriptor, F_SETFD, FD_CLOEXEC);
#endif
    if (descriptor >= 0)
        self->sockets[self->socket_count++] = descriptor;
    return descriptor;
}

static int on_close_socket(void *context, int descriptor)
{
    Connection *self = context;
    for (int index = 0; index < self->socket_count; index++)
        if (self->sockets[index] == descriptor)
            self->sockets[index] = self->sockets[--self->socket_count];
    return close(descriptor);
}

static int on_connected(void *context, char *Py_UNUSED(remote), char *Py_UNUSED(local),
                        int Py_UNUSED(remote_port), int Py_UNUSED(local_port))
{
    Connection *self = context;
    set_looking_up(self, false);
    /* libcurl quietly sends a request again if a kept connection dies without a reply. The first
     * one may have taken effect, which the caller has to know. */
    if (self->sent && !self->repeatable) {
        self->own_error = "the connection was closed without a reply";
        return 1;
    }
    self->sent = true;
    self->travelled++;
    return 0;
}

/* Running a transfer. Nothing in this part needs the GIL. */

static void end_transfer(Connection *self, int code)
{
    self->code = code;
    self->done = true;
    if (code)
        curl.easy_getinfo(self->easy, CURLINFO_HTTP_CONNECTCODE, &self->proxy_status);
    if (self->added)
        curl.multi_remove_handle(self->multi, self->easy);
    self->added = false;
    set_looking_up(self, false);
}

/* Do all that can be done without waiting. */
static void perform(Connection *self)
{
    int running = 0, left, failure = 0;
    if (!self->added && !(self->added = curl.multi_add_handle(self->multi, self->easy) == 0))
        failure = CURLE_OUT_OF_MEMORY;
    if (self->paused && self->body_taken) {
        self->paused = false;
        failure = curl.easy_pause(self->easy, CURLPAUSE_CONT);
    }
    if (!failure && curl.multi_perform(self->multi, &running) != 0)
        failure = CURLE_RECV_ERROR;
    if (failure || !running) {
        CURLMsg *message = failure ? NULL : curl.multi_info_read(self->multi, &left);
        end_transfer(self, message ? message->data.result : failure ? failure : CURLE_RECV_ERROR);
    }
}

/* Whether Python has to take the held bytes, or give a target, before the transfer goes on. */
static bool has_news(Connection *self)
{
    return !self->target && (self->held.size > self->enough || awaits_target(self));
}

/* Waking for every few packets costs both ends more CPU than the bytes do. */
static void set_low_water(Connection *self, int *current, int bytes)
{
    if (*current != bytes && self->socket_count == 1)
        setsockopt(self->sockets[0], SOL_SOCKET, SO_RCVLOWAT, &bytes, sizeof bytes);
    *current = bytes;
}

static void run(Connection *self, double seconds)
{
    double deadline = monotonic_seconds() + seconds;
    int low_water = 1;
    while (!has_news(self)) {
        gate_enter();
        perform(self);
        gate_leave();
        double left = deadline - monotonic_seconds();
        if (self->done || has_news(self) || left <= 0 || atomic_exchange(&self->woken, false))
            break;
        bool long_rest = self->target && self->length - self->received >= LONG_REST;
        set_low_water(self, &low_water, long_rest ? LONG_REST / 2 : 1);
        curl.multi_poll(self->multi, NULL, 0, (int)(Py_MIN(left, 60) * 1000) + 1, NULL);
    }
    set_low_water(self, &low_water, 1); /* So the next step sees even a trickle. */
}

/* How long a connection can wait for its socket to become readable, up to `longest`. */
static int milliseconds_to_wait(Connection *self, int longest)
{
    long timeout = -1;
    if (!self->sent || self->socket_count != 1)
        return SETUP_POLL_MILLISECONDS;
    curl.multi_timeout(self->multi, &timeout);
    return 0 <= timeout && timeout < longest ? (int)timeout : longest;
}

static void run_together(Connection **all, Py_ssize_t count, double seconds)
{
    struct curl_waitfd sockets[MAX_TOGETHER] = {0};
    double deadline = monotonic_seconds() + seconds;
    for (bool news = false, first = true; !news; first = false) {
        int longest = (int)(Py_MIN(Py_MAX(deadline - monotonic_seconds(), 0), 60) * 1000);
        int wait = longest;
        for (Py_ssize_t index = 0; index < count; index++) {
            Connection *self = all[index];
            bool due = sockets[index].revents || milliseconds_to_wait(self, 2) < 2;
            if (!self->done && due) {
                gate_enter();
                perform(self);
                if (!self->done && has_news(self))
                    end_transfer(self, CURLE_FILESIZE_EXCEEDED);
                gate_leave();
            }
            news |= self->done;
            wait = milliseconds_to_wait(self, wait);
            sockets[index] = (struct curl_waitfd){self->sent ? self->sockets[0] : -1,
                                                  CURL_WAIT_POLLIN, 0};
        }
        if (!first && (!longest || atomic_exchange(&all[0]->woken, false)))
            return;
        if (!news)
            curl.multi_poll(all[0]->multi, sockets, (unsigned)count, wait, NULL);
    }
}

/* Python's side. */

static void release_request(Connection *self)
{
    Py_buffer *pieces = self->pieces;
    Py_ssize_t count = self->piece_count;
    /* A release can run a finaliser, which must find the connection in order. */
    self->pieces = NULL;
    self->piece_count = self->piece = self->piece_offset = 0;
    while (count > 0)
        PyBuffer_Release(&pieces[--count]);
    PyMem_Free(pieces);
}

/* In a forked child the handles are left as they are: freeing them would end the parent's TLS
 * session, and could wait for a resolver thread that does not exist here. */
static void abandon_if_inherited(Connection *self)
{
    if (self->fork_count == fork_count)
        return;
    self->fork_count = fork_count;
    while (self->socket_count > 0)
        close(self->sockets[--self->socket_count]);
    self->easy = self->multi = NULL;
    self->headers = NULL;
    self->target = NULL;
    self->head = self->held = (Buffer){0};
    self->busy = false;
    self->done = true;
    self->code = CURLE_ABORTED_BY_CALLBACK;
    self->own_error = "the process forked during the request";
}

static int check_free(Connection *self)
{
    abandon_if_inherited(self);
    if (!self->busy)
        return 0;
    PyErr_SetString(PyExc_RuntimeError, "another thread is using this connection");
    return -1;
}

static void run_without_gil(Connection *self, double seconds)
{
    if (self->done)
        return;
    self->busy = true;
    Py_BEGIN_ALLOW_THREADS
    run(self, seconds);
    Py_END_ALLOW_THREADS
    self->busy = false;
}

/* Returns the size of the body, or -1 with an exception set. */
static int64_t hold_body(Connection *self, PyObject *body)
{
    Py_ssize_t count = PyTuple_Size(body);
    int64_t size = 0;
    if (count < 0)
        return -1;
    if (!(self->pieces = PyMem_Calloc((size_t)count + 1, sizeof(Py_buffer)))) {
        PyErr_NoMemory();
        return -1;
    }
    for (; self->piece_count < count; self->piece_count++) {
        Py_buffer *piece = &self->pieces[self->piece_count];
        if (PyObject_GetBuffer(PyTuple_GetItem(body, self->piece_count), piece, PyBUF_SIMPLE) < 0)
            return -1;
        size += piece->len;
    }
    return size;
}

/* Each of the lines ends with a NUL. Returns libcurl's code. */
static int set_headers(Connection *self, const char *lines, Py_ssize_t size)
{
    curl.slist_free_all(self->headers);
    self->headers = NULL;
    for (const char *line = lines; line < lines + size; line += strlen(line) + 1) {
        struct curl_slist *longer = curl.slist_append(self->headers, line);
        if (!longer)
            return CURLE_OUT_OF_MEMORY;
        self->headers = longer;
    }
    return curl.easy_setopt(self->easy, CURLOPT_HTTPHEADER, self->headers);
}

static PyObject *connection_start(PyObject *object, PyObject *args)
{
    Connection *self = (Connection *)object;
    const char *method, *url;
    PyObject *headers, *body;
    double connect_timeout;
    if (!PyArg_ParseTuple(args, "sySOd:start", &method, &url, &headers, &body, &connect_timeout) ||
        check_free(self) < 0)
        return NULL;
    if (!self->multi)
        Py_RETURN_NONE; /* It is done, and `code` says why. */
    if (!self->done)
        return PyErr_Format(PyExc_RuntimeError, "the last request has not ended");
    release_request(self);
    int64_t size = body == Py_None ? 0 : hold_body(self, body);
    if (size < 0)
        return NULL;

    bool is_get = !strcmp(method, "GET"), is_head = !strcmp(method, "HEAD");
    discard(&self->head);
    discard(&self->held);
    self->repeatable = is_get || is_head;
    self->paused = self->body_taken = false;
    self->sent = false;
    self->length = self->received = 0;
    self->travelled = self->proxy_status = self->error[0] = 0;
    self->own_error = NULL;

    void *easy = self->easy;
    curl.easy_setopt(easy, CURLOPT_HTTPGET, 1L); /* This also resets NOBODY and UPLOAD. */
    if (is_head) {
        curl.easy_setopt(easy, CURLOPT_NOBODY, 1L);
    } else if (body != Py_None) {
        curl.easy_setopt(easy, CURLOPT_UPLOAD, 1L);
        curl.easy_setopt(easy, CURLOPT_INFILESIZE_LARGE, size);
    }
    curl.easy_setopt(easy, CURLOPT_UPLOAD_BUFFERSIZE,
                     size > LARGE_SEND_BUFFER ? LARGE_SEND_BUFFER : SMALL_SEND_BUFFER);
    curl.easy_setopt(easy, CURLOPT_CONNECTTIMEOUT_MS, (long)(connect_timeout * 1000) + 1);
    int code = curl.easy_setopt(easy, CURLOPT_URL, url);
    if (!code)
        code = curl.easy_setopt(easy, CURLOPT_CUSTOMREQUEST, method);
    if (!code)
        code = set_headers(self, PyBytes_AsString(headers), PyBytes_Size(headers));
    self->code = code;
    self->done = code != 0;
    Py_RETURN_NONE;
}

static PyObject *connection_advance(PyObject *object, PyObject *args)
{
    Connection *self = (Connection *)object;
    Py_ssize_t enough;
    double seconds;
    if (!PyArg_ParseTuple(args, "nd:advance", &enough, &seconds) || check_free(self) < 0)
        return NULL;
    self->enough = enough;
    run_without_gil(self, seconds);
    if (self->done)
        release_request(self);
    Py_RETURN_NONE;
}

PyObject *advance_any(PyObject *Py_UNUSED(module), PyObject *args)
{
    Connection *all[MAX_TOGETHER];
    PyObject *tuple;
    Py_ssize_t enough;
    double seconds;
    if (!PyArg_ParseTuple(args, "O!nd:advance_any", &PyTuple_Type, &tuple, &enough, &seconds))
        return NULL;
    Py_ssize_t count = PyTuple_Size(tuple);
    if (count < 1 || count > MAX_TOGETHER)
        return PyErr_Format(PyExc_ValueError, "expected 1 to %d connections", MAX_TOGETHER);
    for (Py_ssize_t index = 0; index < count; index++) {
        PyObject *item = PyTuple_GetItem(tuple, index);
        if ((PyObject *)Py_TYPE(item) != connection_type)
            return PyErr_Format(PyExc_TypeError, "expected connections");
        if (check_free(all[index] = (Connection *)item) < 0)
            return NULL;
        if (all[index]->done)
            Py_RETURN_NONE;
        all[index]->enough = enough;
    }
    for (Py_ssize_t index = 0; index < count; index++)
        all[index]->busy = true;
    Py_BEGIN_ALLOW_THREADS
    run_together(all, count, seconds);
    Py_END_ALLOW_THREADS
    for (Py_ssize_t index = 0; index < count; index++)
        all[index]->busy = false;
    Py_RETURN_NONE;
}

static PyObject *connection_take(PyObject *object, PyObject *Py_UNUSED(unused))
{
    Connection *self = (Connection *)object;
    if (check_free(self) < 0)
        return NULL;
    PyObject *data = PyBytes_FromStringAndSize(self->held.data, self->held.size);
    if (data && self->held.size) {
        self->body_taken = true;
        if (self->done)
            discard(&self->held);
        self->held.size = 0;
    }
    return data;
}

static PyObject *connection_receive(PyObject *object, PyObject *args)
{
    Connection *self = (Connection *)object;
    PyObject *target;
    long long offset;
    double seconds;
    if (!PyArg_ParseTuple(args, "O!Ld:receive", target_type, &target, &offset, &seconds) ||
        check_free(self) < 0 || target_prepare((Target *)target, offset) < 0)
        return NULL;
    if (offset < 0 || !target_store((Target *)target, offset, self->held.data, self->held.size))
        return PyLong_FromLong(0);
    self->offset = offset + self->held.size;
    self->body_taken = true;
    discard(&self->held);
    self->target = (Target *)target;
    run_without_gil(self, seconds);
    self->target = NULL;
    return PyLong_FromLongLong(self->offset - offset);
}

static PyObject *connection_wake(PyObject *object, PyObject *Py_UNUSED(unused))
{
    Connection *self = (Connection *)object;
    /* The GIL keeps `close` from freeing the handle meanwhile. */
    if (self->multi && self->fork_count == fork_count && !atomic_exchange(&self->woken, true))
        curl.multi_wakeup(self->multi);
    Py_RETURN_NONE;
}

static void close_handles(Connection *self)
{
    void *easy = self->easy, *multi = self->multi;
    self->easy = self->multi = NULL;
    if (easy || multi) {
        self->busy = true;
        Py_BEGIN_ALLOW_THREADS
        gate_enter();
        if (self->added)
            curl.multi_remove_handle(multi, easy);
        if (easy)
            curl.easy_cleanup(easy);
        if (multi)
            curl.multi_cleanup(multi);
        curl.slist_free_all(self->headers);
        self->headers = NULL;
        set_looking_up(self, false);
        gate_leave();
        Py_END_ALLOW_THREADS
        self->busy = self->added = false;
        self->code = CURLE_ABORTED_BY_CALLBACK;
        self->done = true;
    }
    discard(&self->head);
    discard(&self->held);
    release_request(self);
}

static PyObject *connection_close(PyObject *object, PyObject *Py_UNUSED(unused))
{
    Connection *self = (Connection *)object;
    if (check_free(self) < 0)
        return NULL;
    close_handles(self);
    Py_RETURN_NONE;
}

static void connection_dealloc(Connection *self)
{
    abandon_if_inherited(self);
    close_handles(self);
    Py_XDECREF(self->authorities);
    free_instance(self);
}

/* Returns 0, or -1 with an exception set. */
static int set_option(Connection *self, PyObject *pair)
{
    int option, code;
    PyObject *value;
    if (!PyArg_ParseTuple(pair, "iO", &option, &value))
        return -1;
    if (option < CURLOPTTYPE_OBJECTPOINT) {
        long number = PyLong_AsLong(value);
        if (number == -1 && PyErr_Occurred())
            return -1;
        code = curl.easy_setopt(self->easy, option, number);
    } else {
        char *text = NULL;
        if (value != Py_None && PyBytes_AsStringAndSize(value, &text, NULL) < 0)
            return -1;
        code = option < CURLOPTTYPE_FUNCTIONPOINT ? curl.easy_setopt(self->easy, option, text) : -1;
    }
    if (code == 0 || value == Py_None) /* A libcurl that lacks an option has nothing to unset. */
        return 0;
    PyErr_Format(PyExc_OSError, "libcurl refused option %d: %s", option, curl.easy_strerror(code));
    return -1;
}

#define SET_CALLBACK(function, data, callback) \
    (curl.easy_setopt(easy, function, callback) || curl.easy_setopt(easy, data, (void *)self))

static int configure(Connection *self, PyObject *options, PyObject *authorities)
{
    void *easy = self->easy;
    if (curl.easy_setopt(easy, CURLOPT_ERRORBUFFER, self->error) ||
        SET_CALLBACK(CURLOPT_HEADERFUNCTION, CURLOPT_HEADERDATA, on_header) ||
        SET_CALLBACK(CURLOPT_WRITEFUNCTION, CURLOPT_WRITEDATA, on_body) ||
        SET_CALLBACK(CURLOPT_READFUNCTION, CURLOPT_READDATA, on_upload) ||
        SET_CALLBACK(CURLOPT_RESOLVER_START_FUNCTION, CURLOPT_RESOLVER_START_DATA, on_lookup) ||
        SET_CALLBACK(CURLOPT_OPENSOCKETFUNCTION, CURLOPT_OPENSOCKETDATA, on_open_socket) ||
        SET_CALLBACK(CURLOPT_CLOSESOCKETFUNCTION, CURLOPT_CLOSESOCKETDATA, on_close_socket) ||
        SET_CALLBACK(CURLOPT_PREREQFUNCTION, CURLOPT_PREREQDATA, on_connected)) {
        PyErr_SetString(PyExc_OSError, "warmfs needs libcurl 7.80 or later");
        return -1;
    }
    /* Each connection looks its host up itself, so together they use all of its addresses. */
    curl.easy_setopt(easy, CURLOPT_DNS_SHUFFLE_ADDRESSES, 1L);
    /* Without this, closing a connection waits for its name lookup. */
    curl.easy_setopt(easy, CURLOPT_QUICK_EXIT, 1L);
    for (Py_ssize_t index = 0; index < PyTuple_Size(options); index++)
        if (set_option(self, PyTuple_GetItem(options, index)) < 0)
            return -1;
    if (authorities != Py_None) {
        void *store = PyCapsule_GetPointer(authorities, AUTHORITIES_CAPSULE);
        if (!store)
            return -1;
        self->authorities = Py_NewRef(authorities);
        if (!curl.easy_setopt(easy, CURLOPT_SSL_CTX_DATA, store) &&
            !curl.easy_setopt(easy, CURLOPT_SSL_CTX_FUNCTION, use_authorities)) {
            /* With neither of these, libcurl would parse OpenSSL's default bundle, in vain. */
            curl.easy_setopt(easy, CURLOPT_CAINFO, (char *)NULL);
            curl.easy_setopt(easy, CURLOPT_CAPATH, "/dev/null");
        }
    }
    return 0;
}

static PyObject *connection_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *options, *authorities;
    if (!PyArg_ParseTuple(args, "O!O:Connection", &PyTuple_Type, &options, &authorities))
        return NULL;
    if (!curl.easy_init)
        return PyErr_Format(PyExc_RuntimeError, "libcurl has not been loaded");
    Connection *self = (Connection *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->fork_count = fork_count;
    self->done = true;
    /* Neither takes a lock, since pycurl has initialised libcurl. */
    self->easy = curl.easy_init();
    self->multi = curl.multi_init();
    if (!self->easy || !self->multi) {
        Py_DECREF((PyObject *)self);
        return PyErr_NoMemory();
    }
    if (configure(self, options, authorities) < 0)
        Py_CLEAR(self);
    return (PyObject *)self;
}

static PyObject *get_head(PyObject *object, void *Py_UNUSED(closure))
{
    Connection *self = (Connection *)object;
    return check_free(self) < 0 ? NULL : PyBytes_FromStringAndSize(self->head.data, self->head.size);
}

static PyObject *get_error(PyObject *object, void *Py_UNUSED(closure))
{
    Connection *self = (Connection *)object;
    if (check_free(self) < 0)
        return NULL;
    const char *text = self->own_error ? self->own_error
                       : self->error[0] ? self->error
                                        : curl.easy_strerror(self->code);
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace");
}

static PyObject *get_socket(PyObject *object, void *Py_UNUSED(closure))
{
    Connection *self = (Connection *)object;
    if (check_free(self) < 0)
        return NULL;
    return PyLong_FromLong(self->socket_count ? self->sockets[self->socket_count - 1] : -1);
}

static PyGetSetDef attributes[] = {
    {.name = "head", .get = get_head},
    {.name = "error", .get = get_error},
    {.name = "socket", .get = get_socket},
    {.name = NULL},
};

static PyMemberDef members[] = {
    {"done", T_BOOL, offsetof(Connection, done), READONLY, NULL},
    {"sent", T_BOOL, offsetof(Connection, sent), READONLY, NULL},
    {"code", T_INT, offsetof(Connection, code), READONLY, NULL},
    {"proxy_status", T_LONG, offsetof(Connection, proxy_status), READONLY, NULL},
    {"travelled", T_LONGLONG, offsetof(Connection, travelled), READONLY, NULL},
    {"held", T_PYSSIZET, offsetof(Connection, held.size), READONLY, NULL},
    {NULL, 0, 0, 0, NULL},
};

static PyMethodDef methods[] = {
    {"start", connection_start, METH_VARARGS, NULL},
    {"advance", connection_advance, METH_VARARGS, NULL},
    {"take", connection_take, METH_NOARGS, NULL},
    {"receive", connection_receive, METH_VARARGS, NULL},
    {"wake", connection_wake, METH_NOARGS, NULL},
    {"close", connection_close, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, connection_new}, {Py_tp_dealloc, connection_dealloc}, {Py_tp_getset, attributes},
    {Py_tp_members, members},    {Py_tp_methods, methods},            {0, NULL},
};

PyType_Spec connection_spec = {
    "warmfs._util._native.Connection", sizeof(Connection), 0, Py_TPFLAGS_DEFAULT, slots,
};
