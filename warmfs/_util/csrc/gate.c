/* Keeps threads out of libcurl while the process forks, and once it is exiting.
 *
 * A child inherits every lock in the state that it had, so a fork must not happen while another
 * thread holds one of OpenSSL's or the resolver's. At exit OpenSSL frees its global state, and a
 * thread that is still using it would crash the process.
 *
 * A thread inside the gate never needs the GIL, so it is safe to wait for it with the GIL held.
 */

#include "native.h"

#include <time.h>

/* A thread is normally inside for under a millisecond, but a name lookup can take long. */
#define LONGEST_WAIT_SECONDS 1.0

unsigned fork_count;

static atomic_int inside, lookups, forks;
static atomic_bool closed;
static _Thread_local bool is_exiting_thread;

double monotonic_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static void nap(long microseconds)
{
    nanosleep(&(struct timespec){.tv_nsec = microseconds * 1000}, NULL);
}

static bool wait_for_zero(atomic_int *count, double deadline)
{
    while (*count && monotonic_seconds() < deadline)
        nap(100);
    return !*count;
}

void gate_enter(void)
{
    for (;;) {
        inside++;
        if (!forks && (!closed || is_exiting_thread))
            return;
        inside--;
        nap(closed ? 100000 : 500);
    }
}

void gate_leave(void)
{
    inside--;
}

void gate_count_lookups(int change)
{
    lookups += change;
}

static void before_fork(void)
{
    double deadline = monotonic_seconds() + LONGEST_WAIT_SECONDS;
    for (;;) {
        /* The gate stays open for this, since a lookup's end is noticed only from inside it. */
        bool in_time = wait_for_zero(&lookups, deadline);
        forks++;
        wait_for_zero(&inside, monotonic_seconds() + LONGEST_WAIT_SECONDS);
        if (!lookups || !in_time)
            return;
        forks--;
    }
}

static void after_fork_in_parent(void)
{
    forks--;
}

static void after_fork_in_child(void)
{
    inside = lookups = forks = 0;
    fork_count++;
}

int gate_init(void)
{
    if (pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child) == 0)
        return 0;
    PyErr_NoMemory();
    return -1;
}

PyObject *gate_close(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    is_exiting_thread = true;
    closed = true;
    wait_for_zero(&inside, monotonic_seconds() + LONGEST_WAIT_SECONDS);
    Py_RETURN_NONE;
}
