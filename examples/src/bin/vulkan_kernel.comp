#version 450
// After a change, remake the SPIR-V beside this file:
//   glslangValidator --target-env vulkan1.2 -o vulkan_kernel.spv vulkan_kernel.comp

layout(local_size_x = 64) in;
layout(binding = 0) buffer Numbers { uint numbers[]; };

void main() {
    uint index = gl_GlobalInvocationID.x;
    if (index < numbers.length()) {
        numbers[index] *= numbers[index];
    }
}
