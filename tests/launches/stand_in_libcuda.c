// A libcuda.so.1 that runs nothing. It writes each launch down as a line of JSON, for a test to read.

#include <cuda.h>
#include <elf.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_PARAMS = 64, SHARED_BYTES = 227 * 1024 };

struct CUfunc_st {
    char name[128];
    int params, sizes[MAX_PARAMS];
};

// These three are the test's.
int recording = 1;
long tensor_maps_encoded;
const char *take_launches(void);

static char launches[1 << 20];
static size_t used;

static void note(const char *format, ...) {
    va_list values;
    va_start(values, format);
    used += vsnprintf(launches + used, sizeof launches - used, format, values);
    va_end(values);
    if (used >= sizeof launches) abort();
}

static void note_bytes(const char *before, const void *bytes, int size) {
    note("%s\"", before);
    for (int i = 0; i < size; i++) note("%02x", ((const unsigned char *)bytes)[i]);
    note("\"");
}

const char *take_launches(void) {
    launches[used] = 0;
    used = 0;
    return launches;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction f, void **params, void **extra) {
    if (extra) return CUDA_ERROR_NOT_SUPPORTED;
    if (!recording) return CUDA_SUCCESS;
    note("{\"kernel\": \"%s\", \"function\": %zu, \"stream\": %zu, ", f->name, (size_t)f, (size_t)c->hStream);
    note("\"grid\": [%u, %u, %u], ", c->gridDimX, c->gridDimY, c->gridDimZ);
    note("\"block\": [%u, %u, %u], ", c->blockDimX, c->blockDimY, c->blockDimZ);
    note("\"shared\": %u, \"attributes\": [", c->sharedMemBytes);
    for (unsigned i = 0; i < c->numAttrs; i++) {
        // The longest value that Triton sets is a cluster's three sizes. It zeroes the rest of the others.
        const CUlaunchAttribute *a = &c->attrs[i];
        note("%s[%d, %u, %u, %u]", i ? ", " : "", a->id, a->value.clusterDim.x, a->value.clusterDim.y,
             a->value.clusterDim.z);
    }
    note("], \"params\": [");
    for (int i = 0; i < f->params; i++) note_bytes(i ? ", " : "", params[i], f->sizes[i]);
    note("]}\n");
    return CUDA_SUCCESS;
}

// The map holds every argument whole, so two maps are equal only if they were made from the same.
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *dims, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                CUtensorMapFloatOOBfill fill) {
    if (rank < 1 || rank > 5 || !address || (size_t)address % 16) return CUDA_ERROR_INVALID_VALUE;
    // Triton clears a bit of the second word in a small tensor's map.
    cuuint64_t words[16] = {(size_t)address, ~0ull};
    const unsigned char options[8] = {type, rank, interleave, swizzle, promotion, fill};
    memcpy(&words[2], options, sizeof options);
    for (unsigned i = 0; i < rank; i++) {
        if (dims[i] > 1ull << 32 || box[i] > 256 || steps[i] > 8) return CUDA_ERROR_INVALID_VALUE;
        words[3 + i] = dims[i] << 24 | box[i] << 8 | steps[i];
        if (i + 1 < rank) words[8 + i] = strides[i];
    }
    memcpy(map, words, sizeof words);
    tensor_maps_encoded++;
    return CUDA_SUCCESS;
}

// Triton keeps the cubin alive, and asks for its one kernel straight away.
CUresult cuModuleLoadData(CUmodule *module, const void *cubin) {
    *module = (CUmodule)cubin;
    return CUDA_SUCCESS;
}

// As the real driver does, this reads the parameters' sizes from the cubin, and takes no launcher's word.
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    enum { HAS_PAYLOAD = 4, PARAM_INFO = 0x17 };
    const char *cubin = (const char *)module;
    const Elf64_Ehdr *header = (const void *)cubin;
    const Elf64_Shdr *sections = (const void *)(cubin + header->e_shoff);
    const char *titles = cubin + sections[header->e_shstrndx].sh_offset;
    CUfunction f = *function = calloc(1, sizeof *f);
    snprintf(f->name, sizeof f->name, "%s", name);
    for (const Elf64_Shdr *s = sections; s < sections + header->e_shnum; s++) {
        const char *title = titles + s->sh_name;
        if (strncmp(title, ".nv.info.", 9) || strcmp(title + 9, name)) continue;
        for (const char *at = cubin + s->sh_offset; at < cubin + s->sh_offset + s->sh_size;) {
            const struct {
                uint8_t format, attribute;
                uint16_t payload_bytes;
                uint32_t index;
                uint16_t ordinal, offset;
                uint32_t flags : 18, size : 14;
            } *entry = (const void *)at;
            if (entry->attribute == PARAM_INFO) {
                if (entry->ordinal >= MAX_PARAMS) return CUDA_ERROR_INVALID_IMAGE;
                f->sizes[entry->ordinal] = entry->size;
                f->params++;
            }
            at += 4 + (entry->format == HAS_PAYLOAD ? entry->payload_bytes : 0);
        }
    }
    return f->params ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

// The rest is the least that Triton needs to load a kernel.

#define ANSWER(place, value) { *place = value; return CUDA_SUCCESS; }

CUresult cuCtxGetCurrent(CUcontext *context) ANSWER(context, (CUcontext)1)
CUresult cuDeviceGet(CUdevice *device, int ordinal) ANSWER(device, ordinal)
CUresult cuDriverGetVersion(int *version) ANSWER(version, 13000)
CUresult cuGetErrorString(CUresult error, const char **text) ANSWER(text, "refused by the stand-in")
CUresult cuPointerGetAttribute(void *out, CUpointer_attribute a, CUdeviceptr p) ANSWER((CUdeviceptr *)out, p)
CUresult cuFuncGetAttribute(int *out, CUfunction_attribute a, CUfunction f)
    ANSWER(out, a == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0)
CUresult cuDeviceGetAttribute(int *out, CUdevice_attribute a, CUdevice device)
    ANSWER(out, a == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? SHARED_BYTES : 0)
CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute a, int value) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction f, CUfunc_cache config) { return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }

// Triton links to these, and calls none of them here.

#define REFUSE { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuCtxGetDevice(CUdevice *device) REFUSE
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) REFUSE
CUresult cuCtxSetCurrent(CUcontext context) REFUSE
CUresult cuCtxSetLimit(CUlimit limit, size_t value) REFUSE
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) REFUSE
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) REFUSE
