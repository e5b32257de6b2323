/* Finds libcurl's functions, and shares one parsed CA bundle between connections. */

#include "native.h"

#include "libcurl.h"

#include <dlfcn.h>

/* As libcurl sets them: prefer the bundle's certificates, and accept an intermediate one there. */
#define X509_V_FLAG_TRUSTED_FIRST 0x8000
#define X509_V_FLAG_PARTIAL_CHAIN 0x80000

struct Libcurl curl;

static struct Openssl {
    void *(*X509_STORE_new)(void);
    int (*X509_STORE_up_ref)(void *store);
    int (*X509_STORE_load_file)(void *store, const char *path);
    int (*X509_STORE_set_flags)(void *store, unsigned long flags);
    void (*X509_STORE_free)(void *store);
    void (*SSL_CTX_set_cert_store)(void *context, void *store);
    void (*ERR_clear_error)(void);
} openssl;

#define FIND(table, prefix, name) (table.name = dlsym(library, prefix #name))
#define CURL(name) FIND(found, "curl_", name)
#define OPENSSL(name) FIND(tls, "", name)

PyObject *load_libcurl(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *path;
    int uses_openssl;
    if (!PyArg_ParseTuple(args, "yp:load_libcurl", &path, &uses_openssl))
        return NULL;
    if (curl.easy_init)
        Py_RETURN_NONE;
    /* dlsym also searches a library's dependencies, so this finds pycurl's own libcurl. */
    void *library = dlopen(path, RTLD_NOW | RTLD_NOLOAD);
    struct Libcurl found;
    struct Openssl tls;
    if (!(library && CURL(easy_init) && CURL(easy_setopt) && CURL(easy_getinfo) &&
          CURL(easy_pause) && CURL(easy_strerror) && CURL(easy_cleanup) && CURL(multi_init) &&
          CURL(multi_add_handle) && CURL(multi_remove_handle) && CURL(multi_perform) &&
          CURL(multi_poll) && CURL(multi_wakeup) && CURL(multi_info_read) && CURL(multi_cleanup) &&
          CURL(multi_timeout) && CURL(slist_append) && CURL(slist_free_all))) {
        const char *reason = dlerror();
        return PyErr_Format(PyExc_OSError, "%s", reason ? reason : "pycurl is not loaded");
    }
    curl = found;
    if (uses_openssl && OPENSSL(X509_STORE_new) && OPENSSL(X509_STORE_up_ref) &&
        OPENSSL(X509_STORE_load_file) && OPENSSL(X509_STORE_set_flags) &&
        OPENSSL(X509_STORE_free) && OPENSSL(SSL_CTX_set_cert_store) && OPENSSL(ERR_clear_error))
        openssl = tls;
    Py_RETURN_NONE;
}

static void free_authorities(PyObject *capsule)
{
    openssl.X509_STORE_free(PyCapsule_GetPointer(capsule, AUTHORITIES_CAPSULE));
}

/* This keeps the GIL, so that threads which connect at once do not each parse the bundle. */
PyObject *load_authorities(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *path;
    if (!PyArg_ParseTuple(args, "y:load_authorities", &path))
        return NULL;
    void *store = openssl.X509_STORE_new ? openssl.X509_STORE_new() : NULL;
    if (!store)
        Py_RETURN_NONE;
    if (!openssl.X509_STORE_load_file(store, path)) {
        openssl.X509_STORE_free(store);
        openssl.ERR_clear_error();
        Py_RETURN_NONE;
    }
    openssl.X509_STORE_set_flags(store, X509_V_FLAG_TRUSTED_FIRST | X509_V_FLAG_PARTIAL_CHAIN);
    PyObject *capsule = PyCapsule_New(store, AUTHORITIES_CAPSULE, free_authorities);
    if (!capsule)
        openssl.X509_STORE_free(store);
    return capsule;
}

int use_authorities(void *Py_UNUSED(easy), void *ssl_context, void *store)
{
    if (!openssl.X509_STORE_up_ref(store))
        return CURLE_OUT_OF_MEMORY;
    openssl.SSL_CTX_set_cert_store(ssl_context, store);
    return 0;
}
