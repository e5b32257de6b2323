/* The buffers where a range of a file belongs. pure_target.py states the contract. */

#include "native.h"

/* `close` waits for one step of a copy at most. */
#define COPY_STEP (256 * 1024)

typedef struct {
    int64_t start;
    int64_t stop;
    Py_buffer buffer;
} Segment;

struct Target {
    PyObject_HEAD
    Segment *segments;
    /* How many segments still hold their buffer. Guarded by the GIL. */
    Py_ssize_t held;
    int64_t start, stop;
    unsigned fork_count;
    atomic_bool closed;
    /* Held for each step of a copy, and guards changes to the two fields below. Its holder never
     * waits for the GIL, so it can be taken with or without that. */
    pthread_mutex_t mutex;
    _Atomic int64_t filled;
    /* No segment before this one has bytes missing. */
    Py_ssize_t current;
};

/* In a forked child, the mutex may be held by a thread that no longer exists. */
static void adopt(Target *self)
{
    if (self->fork_count != fork_count) {
        self->fork_count = fork_count;
        self->mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    }
}

static int refuse_write(void)
{
    PyErr_SetString(PyExc_ValueError, "the bytes leave a hole in the target, or run past its end");
    return -1;
}

int target_prepare(Target *self, int64_t offset)
{
    adopt(self);
    return self->closed || (0 <= offset && offset <= self->filled) ? 0 : refuse_write();
}

/* With the mutex held: move `filled` towards `end`. `data` holds the bytes from `offset` on. */
static void store_step(Target *self, int64_t offset, const char *data, int64_t end)
{
    int64_t at = self->filled;
    while (self->segments[self->current].stop <= at)
        self->current++;
    Segment *segment = &self->segments[self->current];
    if (at < segment->start) {
        self->filled = Py_MIN(segment->start, end);
        return;
    }
    int64_t size = Py_MIN(Py_MIN(segment->stop, end) - at, COPY_STEP);
    memmove((char *)segment->buffer.buf + (at - segment->start), data + (at - offset), (size_t)size);
    self->filled = at + size;
}

bool target_store(Target *self, int64_t offset, const char *data, int64_t size)
{
    if (size > self->stop - offset)
        return false;
    int64_t end = offset + size;
    while (!self->closed && self->filled < end) {
        pthread_mutex_lock(&self->mutex);
        if (!self->closed && self->filled < end)
            store_step(self, offset, data, end);
        pthread_mutex_unlock(&self->mutex);
    }
    return !self->closed;
}

static PyObject *target_write(PyObject *object, PyObject *args)
{
    Target *self = (Target *)object;
    long long offset;
    Py_buffer data;
    if (!PyArg_ParseTuple(args, "Ly*:write", &offset, &data))
        return NULL;
    int status = target_prepare(self, offset);
    if (status == 0 && !self->closed) {
        PyThreadState *state = data.len < MIN_UNLOCKED_COPY ? NULL : PyEval_SaveThread();
        bool stored = target_store(self, offset, data.buf, data.len);
        if (state)
            PyEval_RestoreThread(state);
        if (!stored && !self->closed)
            status = refuse_write();
    }
    PyBuffer_Release(&data);
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

static void release_buffers(Target *self)
{
    /* A release can run a finaliser that closes this target again, so lower the count first. */
    while (self->held > 0)
        PyBuffer_Release(&self->segments[--self->held].buffer);
}

static PyObject *target_close(PyObject *object, PyObject *Py_UNUSED(unused))
{
    Target *self = (Target *)object;
    adopt(self);
    self->closed = true;
    pthread_mutex_lock(&self->mutex);
    pthread_mutex_unlock(&self->mutex);
    release_buffers(self);
    Py_RETURN_NONE;
}

static int add_segment(Target *self, PyObject *pair)
{
    Segment *segment = &self->segments[self->held];
    PyObject *fields = PySequence_Tuple(pair);
    long long start;
    int parsed = fields && PyArg_ParseTuple(fields, "Lw*:Target", &start, &segment->buffer);
    Py_XDECREF(fields);
    if (!parsed)
        return -1;
    self->held++;
    if (start < self->stop || segment->buffer.len > INT64_MAX - start) {
        PyErr_SetString(PyExc_ValueError, "a target's buffers must ascend from 0 and not overlap");
        return -1;
    }
    segment->start = start;
    segment->stop = self->stop = start + segment->buffer.len;
    return 0;
}

static int add_segments(Target *self, PyObject *pairs)
{
    Py_ssize_t count = PyTuple_Size(pairs);
    if (count == 0) {
        PyErr_SetString(PyExc_ValueError, "a target needs at least one buffer");
        return -1;
    }
    if (!(self->segments = PyMem_Calloc((size_t)count, sizeof(Segment)))) {
        PyErr_NoMemory();
        return -1;
    }
    for (Py_ssize_t index = 0; index < count; index++)
        if (add_segment(self, PyTuple_GetItem(pairs, index)) < 0)
            return -1;
    self->filled = self->start = self->segments[0].start;
    return 0;
}

static PyObject *target_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"buffers", NULL};
    PyObject *buffers, *pairs;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O:Target", names, &buffers) ||
        !(pairs = PySequence_Tuple(buffers)))
        return NULL;
    Target *self = (Target *)PyType_GenericAlloc(type, 0);
    if (self) {
        self->fork_count = fork_count;
        self->mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
        if (add_segments(self, pairs) < 0)
            Py_CLEAR(self);
    }
    Py_DECREF(pairs);
    return (PyObject *)self;
}

static void target_dealloc(Target *self)
{
    release_buffers(self);
    PyMem_Free(self->segments);
    free_instance(self);
}

#define GETTER(name, convert) \
    static PyObject *get_##name(PyObject *self, void *Py_UNUSED(closure)) \
    { \
        return convert(((Target *)self)->name); \
    }

GETTER(start, PyLong_FromLongLong)
GETTER(stop, PyLong_FromLongLong)
GETTER(filled, PyLong_FromLongLong)
GETTER(closed, PyBool_FromLong)

static PyGetSetDef attributes[] = {
    {.name = "start", .get = get_start},
    {.name = "stop", .get = get_stop},
    {.name = "filled", .get = get_filled},
    {.name = "closed", .get = get_closed},
    {.name = NULL},
};

static PyMethodDef methods[] = {
    {"write", target_write, METH_VARARGS, NULL},
    {"close", target_close, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, target_new},
    {Py_tp_dealloc, target_dealloc},
    {Py_tp_getset, attributes},
    {Py_tp_methods, methods},
    {0, NULL},
};

PyType_Spec target_spec = {
    "warmfs._util._native.Target", sizeof(Target), 0, Py_TPFLAGS_DEFAULT, slots,
};
