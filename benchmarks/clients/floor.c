/* The floor: one libcurl multi loop that copies bodies into memory, and does nothing else.
 *
 * libcurl's functions are looked up through pycurl's extension module, so this is the very libcurl
 * and TLS library that warmfs uses, and no headers are needed. The numbers below are part of
 * libcurl's stable ABI.
 */
#include <dlfcn.h>
#include <stddef.h>
#include <string.h>

enum {
    CURLOPT_FAILONERROR = 45,
    CURLOPT_BUFFERSIZE = 98,
    CURLOPT_WRITEDATA = 10001,
    CURLOPT_URL = 10002,
    CURLOPT_RANGE = 10007,
    CURLOPT_CAINFO = 10065,
    CURLOPT_WRITEFUNCTION = 20011,
};

struct message { /* CURLMsg */
    int kind;
    void *easy;
    union { void *unused; int result; } data;
};

struct transfer {
    const char *url, *range; /* The range is NULL for a whole object. */
    char *target;
    size_t size, filled;
};

static void *(*curl_easy_init)(void), *(*curl_multi_init)(void);
static int (*curl_easy_setopt)(void *, int, ...);
static void (*curl_easy_cleanup)(void *);
static int (*curl_multi_add_handle)(void *, void *), (*curl_multi_remove_handle)(void *, void *);
static int (*curl_multi_perform)(void *, int *);
static int (*curl_multi_poll)(void *, void *, unsigned, int, int *);
static struct message *(*curl_multi_info_read)(void *, int *);

static void *multi;

#define FIND(name) (*(void **)&name = dlsym(library, #name))

/* Returns 0 if libcurl cannot be reached through that module. */
int floor_open(const char *pycurl) {
    void *library = dlopen(pycurl, RTLD_LAZY);
    return library && FIND(curl_easy_init) && FIND(curl_easy_setopt) && FIND(curl_easy_cleanup) &&
           FIND(curl_multi_init) && FIND(curl_multi_add_handle) && FIND(curl_multi_remove_handle) &&
           FIND(curl_multi_perform) && FIND(curl_multi_poll) && FIND(curl_multi_info_read) &&
           (multi = curl_multi_init());
}

static size_t keep(char *data, size_t one, size_t size, void *argument) {
    struct transfer *transfer = argument;
    (void)one;
    if (size > transfer->size - transfer->filled) return 0;
    memcpy(transfer->target + transfer->filled, data, size);
    transfer->filled += size;
    return size;
}

static void start(void *easy, struct transfer *transfer) {
    curl_easy_setopt(easy, CURLOPT_URL, transfer->url);
    curl_easy_setopt(easy, CURLOPT_RANGE, transfer->range);
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, transfer);
    curl_multi_add_handle(multi, easy);
}

/* Returns 0, or the CURLcode of the first transfer that failed. */
int floor_fetch(struct transfer *transfers, int count, int in_flight, const char *ca_file) {
    int started = 0, finished = 0, unused;
    while (started < count && started < in_flight) {
        void *easy = curl_easy_init();
        curl_easy_setopt(easy, CURLOPT_FAILONERROR, 1L);
        curl_easy_setopt(easy, CURLOPT_BUFFERSIZE, 512L * 1024);
        curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, keep);
        if (ca_file) curl_easy_setopt(easy, CURLOPT_CAINFO, ca_file);
        start(easy, &transfers[started++]);
    }
    while (finished < count) {
        curl_multi_poll(multi, NULL, 0, 1000, NULL);
        curl_multi_perform(multi, &unused);
        for (struct message *message; (message = curl_multi_info_read(multi, &unused));) {
            void *easy = message->easy;
            if (message->data.result) return message->data.result;
            curl_multi_remove_handle(multi, easy);
            finished++;
            if (started < count) start(easy, &transfers[started++]);
            else curl_easy_cleanup(easy);
        }
    }
    return 0;
}
