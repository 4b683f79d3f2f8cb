// The CUDA test double: allocations, events and pages that other processes open.
#include <string.h>
#include <unistd.h>

#include "cuda_double.h"

static void write_ticket(char bytes[CU_IPC_HANDLE_SIZE], Ticket ticket) {
  memcpy(memset(bytes, 0, CU_IPC_HANDLE_SIZE), &ticket, sizeof ticket);
}

// A process cannot open its own handles.
static int read_ticket(const char bytes[CU_IPC_HANDLE_SIZE], Ticket *ticket) {
  memcpy(ticket, bytes, sizeof *ticket);
  return ticket->pid == getpid() ? CUDA_ERROR_INVALID_CONTEXT : OK;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
  ENTER_CONTEXT;
  Ticket ticket;
  TRY(export_allocation(address, &ticket));
  write_ticket(handle->reserved, ticket);
  return OK;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags) {
  ENTER_CONTEXT;
  Ticket ticket;
  uint64_t start;
  TRY(flags > CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS ? INVALID_VALUE : read_ticket(handle.reserved, &ticket));
  TRY(check_capture() ?: open_allocation(card, ticket, flags, &start));
  *address = start;
  return OK;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  ENTER_CONTEXT;
  return check_capture() ?: close_allocation(address);
}

CUresult cuIpcGetEventHandle(CUipcEventHandle *handle, CUevent event) {
  ENTER;
  Ticket ticket;
  TRY(export_event((Event *)event, &ticket));
  write_ticket(handle->reserved, ticket);
  return OK;
}

CUresult cuIpcOpenEventHandle(CUevent *event, CUipcEventHandle handle) {
  ENTER_CONTEXT;
  Ticket ticket;
  return read_ticket(handle.reserved, &ticket) ?: open_event(ticket, (Event **)event);
}

CUresult cuMemExportToShareableHandle(void *fd, CUmemGenericAllocationHandle page, CUmemAllocationHandleType type,
                                      unsigned long long flags) {
  ENTER;
  return flags || type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR ? INVALID_VALUE : export_page((Page *)page, fd);
}

// `fd` is the descriptor itself, and not its address.
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *fd,
                                        CUmemAllocationHandleType type) {
  ENTER;
  if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) return NOT_SUPPORTED;
  Page *page;
  TRY((uintptr_t)fd > INT32_MAX ? INVALID_VALUE : import_page((uintptr_t)fd, &page));
  *handle = (uintptr_t)page;
  return OK;
}
