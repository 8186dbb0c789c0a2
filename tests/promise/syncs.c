/* For LD_PRELOAD. Before each fsync or fdatasync, tells disk.py which file it is, and waits for its leave. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

static void tell(int descriptor) {
    struct stat file;
    if (fstat(descriptor, &file)) return;
    uint64_t identity[] = {file.st_dev, file.st_ino};
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, getenv("SYNCS_SOCKET"), sizeof address.sun_path - 1);
    int line = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    char leave;
    if (TEMP_FAILURE_RETRY(connect(line, (struct sockaddr *)&address, sizeof address))
        || TEMP_FAILURE_RETRY(write(line, identity, sizeof identity)) != sizeof identity
        || TEMP_FAILURE_RETRY(read(line, &leave, 1)) != 1)
        abort();
    close(line);
}

int fsync(int descriptor) {
    tell(descriptor);
    return syscall(SYS_fsync, descriptor);
}

int fdatasync(int descriptor) {
    tell(descriptor);
    return syscall(SYS_fdatasync, descriptor);
}
