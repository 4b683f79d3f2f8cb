// Memory that processes share: an anonymous file of a label and then the bytes.
//
// Memory moves into a file only when it is first exported, so that the rest costs no file descriptors.
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "model.h"

// A whole number of pages on any host.
#define LABEL_BYTES ((size_t)64 << 10)
#define CHUNK_BYTES ((size_t)4096)

static void *map_file(int fd, void *at, size_t offset, size_t bytes) {
  void *memory = mmap(at, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | (at ? MAP_FIXED : 0), fd, offset);
  if (memory == MAP_FAILED) misuse("the host cannot map %zu shared bytes", bytes);
  return memory;
}

// Zeros are passed over, so that untouched memory stays uncommitted.
static void save(int fd, const char *memory, size_t bytes) {
  static const char zeros[CHUNK_BYTES];
  for (size_t at = 0; at < bytes; at += CHUNK_BYTES) {
    size_t part = bytes - at < CHUNK_BYTES ? bytes - at : CHUNK_BYTES;
    if (memcmp(memory + at, zeros, part) && pwrite(fd, memory + at, part, LABEL_BYTES + at) != (ssize_t)part)
      misuse("the host cannot back %zu shared bytes", bytes);
  }
}

Share create_share(enum Contents contents, const Card *card, char *memory, size_t bytes) {
  int fd = memfd_create("test double", MFD_CLOEXEC);
  if (fd < 0 || ftruncate(fd, LABEL_BYTES + bytes)) misuse("the host cannot make a file to share");
  Label *label = map_file(fd, NULL, 0, sizeof *label);
  label->contents = contents, label->slot = card->slot, label->bytes = bytes;
  save(fd, memory, bytes);
  if (bytes) map_file(fd, memory, LABEL_BYTES, bytes);
  return (Share){fd, label};
}

int open_share(enum Contents contents, int fd, Share *share, char **memory) {
  Label label;
  if (pread(fd, &label, sizeof label, 0) != sizeof label || label.contents != contents) return INVALID_VALUE;
  if (label.slot >= card_count) return INVALID_DEVICE;
  *share = (Share){-1, map_file(fd, NULL, 0, sizeof label)};
  if (label.bytes) *memory = map_file(fd, NULL, LABEL_BYTES, label.bytes);
  return OK;
}

static uint64_t inode_of(int fd) {
  struct stat status;
  return fstat(fd, &status) ? 0 : status.st_ino;
}

Ticket ticket_for(Share share) { return (Ticket){getpid(), share.fd, inode_of(share.fd)}; }

int redeem(enum Contents contents, Ticket ticket, Share *share, char **memory) {
  char path[64];
  snprintf(path, sizeof path, "/proc/%d/fd/%d", ticket.pid, ticket.fd);
  // The exporter may have closed that number, and used it again for another file.
  struct stat status;
  int fd = stat(path, &status) || status.st_ino != ticket.inode ? -1 : open(path, O_RDWR | O_CLOEXEC);
  if (fd < 0) return INVALID_HANDLE;
  int result = open_share(contents, fd, share, memory);
  close(fd);
  return result;
}

void close_share(Share share) {
  if (!share.label) return;
  if (share.fd >= 0) close(share.fd);
  // Queued steps may still point into an event's label.
  if (share.label->contents != SHARED_EVENT) munmap(share.label, sizeof *share.label);
}
