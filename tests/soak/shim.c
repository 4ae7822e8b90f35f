/* Preloaded into one child, to step its wall clock, fill its disk, or kill it at a chosen write.
 *
 * SOAK_CONTROL names a file that holds a struct Control, which the soak changes while the child
 * runs. `writes` counts the writes to files under SOAK_FOLDER. They fail with ENOSPC while `full`
 * is set, which write number `full_at` does. Write number `kill_at` kills the child instead.
 *
 * An agent stamps a sample by reading the wall clock and then the boot clock. `stamp_ms` is the
 * boot clock at the last such pair.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

struct Control {
    long long offset_seconds, stamp_ms, full, refused_writes, writes, full_at, kill_at;
};

static struct Control untouched;
static volatile struct Control *control = &untouched;
static const char *folder;

__attribute__((constructor)) static void attach(void) {
    int fd = open(getenv("SOAK_CONTROL"), O_RDWR);
    void *mapped = mmap(NULL, sizeof untouched, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (mapped == MAP_FAILED) abort();
    close(fd);
    folder = strdup(getenv("SOAK_FOLDER"));
    control = mapped;
}

#define NEXT(name) \
    static __typeof__(name) *next; \
    if (!next) next = dlsym(RTLD_NEXT, #name)

int clock_gettime(clockid_t clock, struct timespec *now) {
    NEXT(clock_gettime);
    static __thread clockid_t before = -1;
    int result = next(clock, now);
    if (before == CLOCK_REALTIME && clock == CLOCK_BOOTTIME && gettid() == getpid())
        control->stamp_ms = now->tv_sec * 1000 + now->tv_nsec / 1000000;
    before = clock;
    if (!result && (clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE))
        now->tv_sec += control->offset_seconds;
    return result;
}

time_t time(time_t *out) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return out ? *out = now.tv_sec : now.tv_sec;
}

static int has_no_room(int fd) {
    char link[64], path[PATH_MAX] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (readlink(link, path, sizeof path - 1) < 0 || strncmp(path, folder, strlen(folder))) return 0;
    long long number = ++control->writes;
    if (number == control->kill_at) raise(SIGKILL);
    if (number == control->full_at) control->full = 1;
    if (!control->full) return 0;
    control->refused_writes++;
    errno = ENOSPC;
    return 1;
}

ssize_t write(int fd, const void *data, size_t size) {
    NEXT(write);
    return has_no_room(fd) ? -1 : next(fd, data, size);
}

ssize_t pwrite(int fd, const void *data, size_t size, off_t at) {
    NEXT(pwrite);
    return has_no_room(fd) ? -1 : next(fd, data, size, at);
}

ssize_t pwrite64(int fd, const void *data, size_t size, off64_t at) {
    NEXT(pwrite64);
    return has_no_room(fd) ? -1 : next(fd, data, size, at);
}
