// OpenCL's handles, in a program's own calls.
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include "check.h"

void opencl(void) {
  HighwaterDevice *device = open_device("opencl:0"), *cpu = open_device("cpu");
  HighwaterPool *pool = pool_on("opencl:0", 0, NULL);
  HighwaterBuffer *neighbour = holding(pool, "ebb"), *buffer = holding(pool, "tide");
  HighwaterOpenclHandles handles = {.struct_size = sizeof handles};
  void *mem, *found;
  FAILS(highwater_opencl_handles(cpu, &handles), INVALID_ARGUMENT, "opencl backend");
  OK(highwater_opencl_handles(device, &handles));
  OK(highwater_opencl_mem(buffer, &mem));
  CHECK(!clGetDeviceInfo(handles.device, CL_DEVICE_PLATFORM, sizeof found, &found, NULL) && found == handles.platform);
  CHECK(!clGetMemObjectInfo(mem, CL_MEM_CONTEXT, sizeof found, &found, NULL) && found == handles.context);
  CHECK(!clEnqueueFillBuffer(handles.queue, mem, "~", 1, 1, 2, 0, NULL, NULL));
  CHECK(reads(buffer, 0, "t~~e") && reads(neighbour, 0, "ebb"));
  OK(highwater_buffer_free(buffer));
  OK(highwater_buffer_free(neighbour));
  OK(highwater_pool_free(pool));
  OK(highwater_device_free(device));
  OK(highwater_device_free(cpu));
}
