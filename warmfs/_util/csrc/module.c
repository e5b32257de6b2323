/* warmfs._util._native: moves bytes between libcurl and Python's buffers without the GIL. */

#include "native.h"

PyObject *target_type, *draft_type, *connection_type;

void free_instance(void *self)
{
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    PyObject_Free(self);
    Py_DECREF((PyObject *)type);
}

static PyMethodDef functions[] = {
    {"advance_any", advance_any, METH_VARARGS, NULL},
    {"copy_into", copy_into, METH_VARARGS, NULL},
    {"new_bytes", new_bytes, METH_VARARGS, NULL},
    {"prefer_huge_pages", prefer_huge_pages, METH_O, NULL},
    {"load_libcurl", load_libcurl, METH_VARARGS, NULL},
    {"load_authorities", load_authorities, METH_VARARGS, NULL},
    {"stop_other_threads", gate_close, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "warmfs._util._native",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__native(void)
{
    PyObject *module = PyModule_Create(&definition);
    if (!module || gate_init() < 0 || !(draft_type = PyType_FromSpec(&draft_spec)) ||
        !(target_type = PyType_FromSpec(&target_spec)) ||
        !(connection_type = PyType_FromSpec(&connection_spec)) ||
        PyModule_AddObjectRef(module, "Target", target_type) < 0 ||
        PyModule_AddObjectRef(module, "Connection", connection_type) < 0)
        Py_CLEAR(module);
    return module;
}
