// Jobs on the first Vulkan device, whose first type of memory must suit them.
#include <vulkan/vulkan.h>

#include "job.h"

static VkDevice device;
static PFN_vkSetDebugUtilsObjectNameEXT set_name;

static void name(VkObjectType type, void *handle, const char *text) {
    VkDebugUtilsObjectNameInfoEXT info = {VK_STRUCTURE_TYPE_DEBUG_UTILS_OBJECT_NAME_INFO_EXT, NULL, type, (uint64_t)handle, text};
    OK(set_name(device, &info));
}

static VkBuffer buffer(size_t bytes) {
    VkBufferCreateInfo info = {VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, .size = bytes, .usage = VK_BUFFER_USAGE_TRANSFER_DST_BIT};
    VkBuffer made;
    OK(vkCreateBuffer(device, &info, NULL, &made));
    return made;
}

#define ALLOCATE(bytes, out) \
    vkAllocateMemory(device, &(VkMemoryAllocateInfo){VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, NULL, bytes, 0}, NULL, out)

static void parts(void) {
    VkDeviceMemory block, own, empty;
    VkBuffer mesh = buffer(8 * MIB), alias = buffer(10 * MIB), whole = buffer(16 * MIB);
    OK(ALLOCATE(64 * MIB, &block));
    OK(ALLOCATE(16 * MIB, &own)); // own
    name(VK_OBJECT_TYPE_BUFFER, mesh, "mesh\033[2J");
    OK(vkBindBufferMemory(device, mesh, block, 0));  // mesh
    OK(vkBindBufferMemory(device, alias, block, 0)); // alias

    VkImageCreateInfo info = {VK_STRUCTURE_TYPE_IMAGE_CREATE_INFO, .imageType = VK_IMAGE_TYPE_2D, .format = VK_FORMAT_R8G8B8A8_UNORM,
        .extent = {1024, 1024, 1}, .mipLevels = 1, .arrayLayers = 1, .samples = 1, .usage = VK_IMAGE_USAGE_SAMPLED_BIT};
    VkBindImageMemoryInfo binding = {VK_STRUCTURE_TYPE_BIND_IMAGE_MEMORY_INFO, .memory = block, .memoryOffset = 32 * MIB};
    OK(vkCreateImage(device, &info, NULL, &binding.image));
    OK(vkBindImageMemory2(device, 1, &binding)); // image
    name(VK_OBJECT_TYPE_IMAGE, binding.image, "sky");

    OK(vkBindBufferMemory(device, whole, own, 0));
    name(VK_OBJECT_TYPE_BUFFER, whole, "shadows");
    OK(ALLOCATE(3 * MIB, &empty)); // empty
    vkFreeMemory(device, empty, NULL);

    // The first's bytes pass to its alias, and the block of the second is forgotten.
    vkDestroyBuffer(device, mesh, NULL);
    vkDestroyBuffer(device, whole, NULL);
    vkDestroyImage(device, binding.image, NULL);
}

static VkPhysicalDevice open_device(int by_group) {
    VkApplicationInfo about = {VK_STRUCTURE_TYPE_APPLICATION_INFO, .apiVersion = VK_API_VERSION_1_1};
    VkInstanceCreateInfo info = {VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &about, .enabledExtensionCount = 1,
        .ppEnabledExtensionNames = (const char *[]){VK_EXT_DEBUG_UTILS_EXTENSION_NAME}};
    VkInstance instance;
    VkPhysicalDeviceGroupProperties group = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_GROUP_PROPERTIES};
    OK(vkCreateInstance(&info, NULL, &instance));
    OK((by_group ? vkEnumeratePhysicalDeviceGroups(instance, &(uint32_t){1}, &group)
                 : vkEnumeratePhysicalDevices(instance, &(uint32_t){1}, group.physicalDevices)) < 0);
    VkPhysicalDevice card = group.physicalDevices[0];
    VkDeviceQueueCreateInfo queue = {VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, .queueCount = 1, .pQueuePriorities = &(float){1}};
    VkDeviceCreateInfo wanted = {VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO, .queueCreateInfoCount = 1, .pQueueCreateInfos = &queue};
    OK(vkCreateDevice(card, &wanted, NULL, &device));
    set_name = (PFN_vkSetDebugUtilsObjectNameEXT)vkGetInstanceProcAddr(instance, "vkSetDebugUtilsObjectNameEXT");
    return card;
}

int main(int, char **words) {
    VkPhysicalDevice card = open_device(0);
    if (IS("parts")) parts();
    for (int round = 0; IS("blocks") && round < atoi(words[2]); round++) {
        VkDeviceMemory block;
        VkBuffer small = buffer(4096);
        OK(ALLOCATE(MIB, &block)); // forgotten
        OK(vkBindBufferMemory(device, small, block, 0));
        vkDestroyBuffer(device, small, NULL);
    }
    if (IS("limited")) {
        VkPhysicalDeviceMemoryProperties heaps;
        VkDeviceMemory first, second;
        vkGetPhysicalDeviceMemoryProperties(card, &heaps);
        OK(ALLOCATE(60 * MIB, &first));
        OK(vkBindBufferMemory(device, buffer(MIB), first, 0));
        // It is the same card, however another instance finds it.
        open_device(1);
        printf("%" PRIu64 " %d", heaps.memoryHeaps[0].size / MIB, ALLOCATE(42 * MIB, &second));
        return 1;
    }
}
