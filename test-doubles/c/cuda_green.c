// The CUDA test double: green contexts. Each shares the memory and the events of its card's primary context.
#include "cuda_double.h"

#define SM_GROUP 8

static CUdevResource multiprocessors(unsigned count) {
  return (CUdevResource){.type = CU_DEV_RESOURCE_TYPE_SM, .sm = {count, SM_GROUP, SM_GROUP}};
}

CUresult cuDeviceGetDevResource(CUdevice device, CUdevResource *resource, CUdevResourceType type) {
  int count;
  TRY(cuDeviceGetAttribute(&count, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device));
  *resource = multiprocessors(count);
  return type == CU_DEV_RESOURCE_TYPE_SM ? OK : CUDA_ERROR_INVALID_RESOURCE_TYPE;
}

CUresult cuDevSmResourceSplitByCount(CUdevResource *groups, unsigned *count, const CUdevResource *whole,
                                     CUdevResource *rest, unsigned, unsigned least) {
  ENTER;
  unsigned all = whole->sm.smCount, each = ((least ?: 1) + SM_GROUP - 1) / SM_GROUP * SM_GROUP;
  if (each > all) return CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION;
  if (!groups || *count > all / each) *count = all / each;
  for (unsigned i = 0; groups && i < *count; i++) groups[i] = multiprocessors(each);
  if (rest) *rest = multiprocessors(all - *count * each);
  return OK;
}

CUresult cuDevResourceGenerateDesc(CUdevResourceDesc *description, CUdevResource *resources, unsigned count) {
  ENTER;
  if (!resources || !count) return INVALID_VALUE;
  *description = new_handle("resource description", 1);
  return OK;
}

CUresult cuGreenCtxCreate(CUgreenCtx *green, CUdevResourceDesc description, CUdevice device, unsigned flags) {
  CUcontext primary;
  TRY(flags == CU_GREEN_CTX_DEFAULT_STREAM ? cuDevicePrimaryCtxRetain(&primary, device) : INVALID_VALUE);
  ENTER;
  check_handle("resource description", description);
  CUcontext context = new_handle("green context", sizeof *context);
  *context = (struct CUctx_st){primary->card, .references = 1, .is_green = true};
  *green = (CUgreenCtx)context;
  return OK;
}

// The context is never freed, since its streams outlive it.
static int retire(CUcontext context) {
  ENTER;
  check_handle("green context", context);
  retire_handle(context);
  context->references = 0;
  return OK;
}

CUresult cuGreenCtxDestroy(CUgreenCtx green) {
  CUcontext context = (CUcontext)green;
  return retire(context) ?: (int)cuDevicePrimaryCtxRelease(context->card->ordinal);
}

CUresult cuCtxFromGreenCtx(CUcontext *context, CUgreenCtx green) {
  ENTER;
  check_handle("green context", green);
  *context = (CUcontext)green;
  return OK;
}

CUresult cuGreenCtxStreamCreate(CUstream *stream, CUgreenCtx green, unsigned flags, int priority) {
  CUcontext context;
  TRY(flags == CU_STREAM_NON_BLOCKING ? cuCtxFromGreenCtx(&context, green) : INVALID_VALUE);
  cuCtxPushCurrent(context);
  int status = cuStreamCreateWithPriority(stream, flags, priority);
  cuCtxPopCurrent(NULL);
  return status;
}

CUresult cuStreamGetGreenCtx(CUstream handle, CUgreenCtx *green) {
  ENTER_ANY_STREAM(handle);
  *green = traits_of(stream)->green_context;
  return OK;
}
