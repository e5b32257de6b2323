/* The parts of libcurl's and OpenSSL's public interfaces that the extension uses.
 *
 * They are declared here and found at run time, in the libraries that pycurl has loaded. So the
 * build needs no headers, and the wheel ships no TLS library. libcurl promises that these numbers
 * and layouts never change: https://curl.se/libcurl/abi.html
 */
#ifndef WARMFS_LIBCURL_H
#define WARMFS_LIBCURL_H

#include <stddef.h>

enum {
    /* An option's number says its type: a long below this, and a pointer from here on. */
    CURLOPTTYPE_OBJECTPOINT = 10000,
    CURLOPTTYPE_FUNCTIONPOINT = 20000,

    CURLOPT_NOBODY = 44,
    CURLOPT_UPLOAD = 46,
    CURLOPT_HTTPGET = 80,
    CURLOPT_CONNECTTIMEOUT_MS = 156,
    CURLOPT_DNS_SHUFFLE_ADDRESSES = 275,
    CURLOPT_UPLOAD_BUFFERSIZE = 280,
    CURLOPT_QUICK_EXIT = 322,
    CURLOPT_WRITEDATA = 10001,
    CURLOPT_URL = 10002,
    CURLOPT_READDATA = 10009,
    CURLOPT_ERRORBUFFER = 10010,
    CURLOPT_HTTPHEADER = 10023,
    CURLOPT_HEADERDATA = 10029,
    CURLOPT_CUSTOMREQUEST = 10036,
    CURLOPT_CAINFO = 10065,
    CURLOPT_CAPATH = 10097,
    CURLOPT_SSL_CTX_DATA = 10109,
    CURLOPT_OPENSOCKETDATA = 10164,
    CURLOPT_CLOSESOCKETDATA = 10209,
    CURLOPT_RESOLVER_START_DATA = 10273,
    CURLOPT_PREREQDATA = 10313,
    CURLOPT_WRITEFUNCTION = 20011,
    CURLOPT_READFUNCTION = 20012,
    CURLOPT_HEADERFUNCTION = 20079,
    CURLOPT_SSL_CTX_FUNCTION = 20108,
    CURLOPT_OPENSOCKETFUNCTION = 20163,
    CURLOPT_CLOSESOCKETFUNCTION = 20208,
    CURLOPT_RESOLVER_START_FUNCTION = 20272,
    CURLOPT_PREREQFUNCTION = 20312,
    CURLOPT_INFILESIZE_LARGE = 30115,

    CURLINFO_HTTP_CONNECTCODE = 0x200000 + 22,
    CURLINFO_CONTENT_LENGTH_DOWNLOAD_T = 0x600000 + 15,

    CURLE_OUT_OF_MEMORY = 27,
    CURLE_ABORTED_BY_CALLBACK = 42,
    CURLE_RECV_ERROR = 56,
    CURLE_FILESIZE_EXCEEDED = 63,

    CURL_ERROR_SIZE = 256,
    CURL_WRITEFUNC_PAUSE = 0x10000001,
    CURLPAUSE_CONT = 0,
    CURL_WAIT_POLLIN = 1,
};

struct curl_slist;

struct curl_sockaddr {
    int family, socktype, protocol; /* The address follows. */
};

struct curl_waitfd {
    int fd;
    short events, revents;
};

typedef struct {
    int msg;
    void *easy_handle;
    union {
        void *whatever;
        int result;
    } data;
} CURLMsg;

/* Each member is the function of that name with "curl_" before it. */
extern struct Libcurl {
    void *(*easy_init)(void);
    int (*easy_setopt)(void *easy, int option, ...);
    int (*easy_getinfo)(void *easy, int info, ...);
    int (*easy_pause)(void *easy, int state);
    const char *(*easy_strerror)(int code);
    void (*easy_cleanup)(void *easy);
    void *(*multi_init)(void);
    int (*multi_add_handle)(void *multi, void *easy);
    int (*multi_remove_handle)(void *multi, void *easy);
    int (*multi_perform)(void *multi, int *running);
    int (*multi_poll)(void *multi, void *extra, unsigned count, int milliseconds, int *ready);
    int (*multi_timeout)(void *multi, long *milliseconds);
    int (*multi_wakeup)(void *multi);
    CURLMsg *(*multi_info_read)(void *multi, int *left);
    int (*multi_cleanup)(void *multi);
    struct curl_slist *(*slist_append)(struct curl_slist *list, const char *line);
    void (*slist_free_all)(struct curl_slist *list);
} curl;

#define AUTHORITIES_CAPSULE "warmfs.X509_STORE"

/* A CURLOPT_SSL_CTX_FUNCTION that makes a connection trust the store of `load_authorities`. */
int use_authorities(void *easy, void *ssl_context, void *store);

#endif
