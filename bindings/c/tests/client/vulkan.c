// Vulkan's handles, in a program's own calls.
#include <vulkan/vulkan.h>

#include "check.h"

static void submit(const HighwaterVulkanSubmission *turn, void *commands) {
  VkSemaphore wait = (VkSemaphore)turn->wait_semaphore, signal = (VkSemaphore)turn->signal_semaphore;
  VkPipelineStageFlags stages = VK_PIPELINE_STAGE_ALL_COMMANDS_BIT;
  VkTimelineSemaphoreSubmitInfo values = {
      VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO, NULL, 1, &turn->wait_value, 1, &turn->signal_value};
  VkSubmitInfo info = {VK_STRUCTURE_TYPE_SUBMIT_INFO, &values, 1, &wait, &stages, 1, commands, 1, &signal};
  CHECK(!vkQueueSubmit(turn->queue, 1, &info, VK_NULL_HANDLE));
}

void vulkan(void) {
  HighwaterDevice *device = open_device("vulkan:0"), *cpu = open_device("cpu");
  HighwaterPool *pool = pool_on("vulkan:0", 0, NULL);
  HighwaterBuffer *neighbour = holding(pool, "ebb"), *buffer = holding(pool, "low tide");
  HighwaterVulkanHandles handles = {.struct_size = sizeof handles};
  HighwaterVulkanBufferRange range = {.struct_size = sizeof range};
  HighwaterStream *stream;
  FAILS(highwater_vulkan_handles(cpu, &handles), INVALID_ARGUMENT, "vulkan backend");
  OK(highwater_vulkan_handles(device, &handles));
  OK(highwater_vulkan_buffer_range(buffer, &range));
  OK(highwater_device_default_stream(device, &stream));
  VkPhysicalDeviceProperties properties;
  vkGetPhysicalDeviceProperties(handles.physical_device, &properties);
  CHECK(VK_API_VERSION_1_2 <= handles.api_version && handles.api_version <= properties.apiVersion);
  CHECK(vkGetInstanceProcAddr(handles.instance, "vkCreateDevice") && range.bytes == 8);

  VkCommandPoolCreateInfo family = {VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, NULL, 0, handles.queue_family};
  VkCommandPool command_pool;
  CHECK(!vkCreateCommandPool(handles.device, &family, NULL, &command_pool));
  VkCommandBufferAllocateInfo one = {
      VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, NULL, command_pool, VK_COMMAND_BUFFER_LEVEL_PRIMARY, 1};
  VkCommandBufferBeginInfo begin = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
  VkCommandBuffer commands;
  CHECK(!vkAllocateCommandBuffers(handles.device, &one, &commands) && !vkBeginCommandBuffer(commands, &begin));
  vkCmdFillBuffer(commands, (VkBuffer)range.buffer, range.offset, 4, 0x7e7e7e7e);
  CHECK(!vkEndCommandBuffer(commands));

  REFUSES_NULL(highwater_vulkan_submit(stream, NULL, NULL));
  OK(highwater_vulkan_submit(stream, submit, &commands));
  CHECK(reads(buffer, 0, "~~~~tide") && reads(neighbour, 0, "ebb"));
  vkDestroyCommandPool(handles.device, command_pool, NULL);
  OK(highwater_stream_free(stream));
  OK(highwater_buffer_free(buffer));
  OK(highwater_buffer_free(neighbour));
  OK(highwater_pool_free(pool));
  OK(highwater_device_free(device));
  OK(highwater_device_free(cpu));
}
