"""WebGPU with no GPU, on the Vulkan loader and SwiftShader that Debian's chromium holds."""

import tempfile

ENVIRONMENT = {
    "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1",
    "VK_ICD_FILENAMES": "/usr/lib/chromium/vk_swiftshader_icd.json",
    "LD_LIBRARY_PATH": "/usr/lib/chromium",
    "XDG_RUNTIME_DIR": tempfile.gettempdir(),
}
