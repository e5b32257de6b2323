/* Large buffers that are cheap to allocate and to copy. pure_target.py states the contracts. */

#include "native.h"

#include <sys/mman.h>

#define HUGE_PAGE ((uintptr_t)2 * 1024 * 1024)

static void advise_huge_pages(void *memory, Py_ssize_t size)
{
    uintptr_t start = ((uintptr_t)memory + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
    uintptr_t stop = ((uintptr_t)memory + (uintptr_t)size) / HUGE_PAGE * HUGE_PAGE;
    if (start < stop) {
#ifdef MADV_HUGEPAGE
        madvise((void *)start, stop - start, MADV_HUGEPAGE); /* A refusal only costs speed. */
#endif
    }
}

PyObject *prefer_huge_pages(PyObject *Py_UNUSED(module), PyObject *buffer)
{
    Py_buffer view;
    if (PyObject_GetBuffer(buffer, &view, PyBUF_SIMPLE) < 0)
        return NULL;
    advise_huge_pages(view.buf, view.len);
    PyBuffer_Release(&view);
    Py_RETURN_NONE;
}

PyObject *copy_into(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer out, data;
    if (!PyArg_ParseTuple(args, "w*y*:copy_into", &out, &data))
        return NULL;
    bool fits = out.len == data.len;
    if (fits && out.len > 0) {
        PyThreadState *state = out.len < MIN_UNLOCKED_COPY ? NULL : PyEval_SaveThread();
        memmove(out.buf, data.buf, (size_t)out.len);
        if (state)
            PyEval_RestoreThread(state);
    }
    PyBuffer_Release(&out);
    PyBuffer_Release(&data);
    return fits ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "the buffers differ in size");
}

/* Owns a bytes object that nobody has seen yet, and exports its memory for writing. Every view
 * holds a reference to the draft, so a view that escapes keeps the memory alive. */
typedef struct {
    PyObject_HEAD
    PyObject *bytes;
} Draft;

static int draft_get_buffer(Draft *self, Py_buffer *view, int flags)
{
    return PyBuffer_FillInfo(view, (PyObject *)self, PyBytes_AsString(self->bytes),
                             PyBytes_Size(self->bytes), 0, flags);
}

static void draft_dealloc(Draft *self)
{
    Py_XDECREF(self->bytes);
    free_instance(self);
}

static PyType_Slot draft_slots[] = {
    {Py_bf_getbuffer, draft_get_buffer},
    {Py_tp_dealloc, draft_dealloc},
    {0, NULL},
};

PyType_Spec draft_spec = {
    "warmfs._util._native.Draft",
    sizeof(Draft),
    0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    draft_slots,
};

/* Returns the count that `fill` returned, or -1 with an exception set. */
static Py_ssize_t fill_draft(Draft *draft, PyObject *fill)
{
    PyObject *view = PyMemoryView_FromObject((PyObject *)draft);
    PyObject *result = view ? PyObject_CallFunctionObjArgs(fill, view, NULL) : NULL;
    Py_ssize_t count = result ? PyNumber_AsSsize_t(result, NULL) : -1;
    Py_XDECREF(result);
    Py_XDECREF(view);
    if (0 <= count && count <= PyBytes_Size(draft->bytes))
        return count;
    if (!PyErr_Occurred())
        PyErr_SetString(PyExc_ValueError, "fill returned a count outside the buffer");
    return -1;
}

PyObject *new_bytes(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_ssize_t size, count;
    PyObject *fill, *result = NULL;
    if (!PyArg_ParseTuple(args, "nO:new_bytes", &size, &fill))
        return NULL;
    if (size < 0)
        return PyErr_Format(PyExc_ValueError, "negative count");
    Draft *draft = (Draft *)PyType_GenericAlloc((PyTypeObject *)draft_type, 0);
    if (draft && (draft->bytes = PyBytes_FromStringAndSize(NULL, size))) {
        char *memory = PyBytes_AsString(draft->bytes);
        advise_huge_pages(memory, size);
        if ((count = fill_draft(draft, fill)) >= 0) {
            /* Bytes must not change, so they are copied if a view could still write to them. */
            bool adoptable = count == size && Py_REFCNT((PyObject *)draft) == 1;
            result = adoptable ? Py_NewRef(draft->bytes) : PyBytes_FromStringAndSize(memory, count);
        }
    }
    Py_XDECREF((PyObject *)draft);
    return result;
}
