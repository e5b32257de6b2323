/* What the files of the extension share. _native.pyi describes it as Python sees it. */
#ifndef WARMFS_NATIVE_H
#define WARMFS_NATIVE_H

#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* Beside a busy thread it takes up to 5 ms to get the GIL back, so smaller copies keep it. */
#define MIN_UNLOCKED_COPY (1024 * 1024)

/* gate.c: keeps threads out of libcurl while the process forks, and once it is exiting. */

/* Goes up by one in each forked child, so an object can tell that it has been inherited. */
extern unsigned fork_count;

int gate_init(void);
/* Calls that may take a lock of OpenSSL's go between these two, without the GIL. */
void gate_enter(void);
void gate_leave(void);
/* Counts the name lookups that libcurl is running on threads of its own. */
void gate_count_lookups(int change);
PyObject *gate_close(PyObject *module, PyObject *unused);
double monotonic_seconds(void);

/* target.c */

typedef struct Target Target;
extern PyType_Spec target_spec;
extern PyObject *target_type;

/* Call this with the GIL before `target_store`. It checks that `offset` leaves no hole. */
int target_prepare(Target *target, int64_t offset);
/* Needs no GIL. Returns false if the target is closed, or if the bytes run past its end. */
bool target_store(Target *target, int64_t offset, const char *data, int64_t size);

/* memory.c */

extern PyType_Spec draft_spec;
extern PyObject *draft_type;

PyObject *copy_into(PyObject *module, PyObject *args);
PyObject *new_bytes(PyObject *module, PyObject *args);
PyObject *prefer_huge_pages(PyObject *module, PyObject *buffer);

/* libcurl.c and connection.c */

PyObject *load_libcurl(PyObject *module, PyObject *args);
PyObject *load_authorities(PyObject *module, PyObject *args);
extern PyType_Spec connection_spec;
extern PyObject *connection_type;
PyObject *advance_any(PyObject *module, PyObject *args);

/* module.c */

/* The last step of every `tp_dealloc` here. */
void free_instance(void *self);

#endif
