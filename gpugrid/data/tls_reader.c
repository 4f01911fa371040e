// Reads many TLS records in one call. tls_reader.py says why it is in C.

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <stddef.h>

// Waiting longer is left to Python, which knows the socket's time-out and hears signals.
#define WAIT_MS 100

typedef int (*read_call)(void* ssl, void* buffer, int size);

// Returns how many bytes it has read: fewer than `size` on any failure, or if they are slow to come.
size_t read_records(read_call ssl_read, void* ssl, int fd, char* buffer, size_t size) {
    struct pollfd socket = {.fd = fd, .events = POLLIN};
    size_t done = 0;
    while (done < size) {
        errno = 0;
        int count = ssl_read(ssl, buffer + done, size - done < INT_MAX ? size - done : INT_MAX);
        if (count > 0)
            done += count;
        else if (errno != EAGAIN || poll(&socket, 1, WAIT_MS) <= 0)
            break;
    }
    return done;
}
