/* A stand-in for libnvidia-ml.so.1, so that tests drive the real pynvml without a GPU.
 * Tests fill `devices` through ctypes. Signatures and return codes are those of nvml.h. */
#include <stdio.h>
#include <string.h>

enum { OK = 0, UNINITIALIZED = 1, NOT_SUPPORTED = 3, NOT_FOUND = 6, WRONG_VERSION = 25 };
typedef unsigned long long bytes;

typedef struct {
    char name[96], uuid[96];
    bytes total, reserved, used; /* `used` is without the reserve */
    int major;
    int parent; /* -1 for a card, else the position of a MIG instance's card */
    int slot, handle_error, memory_error;
} Device;

Device devices[32];
int device_count, init_error, has_memory_v2, sessions;

#define NEEDS_INIT if (!sessions) return UNINITIALIZED

static int is_partitioned(Device *card) {
    for (int i = 0; i < device_count; i++)
        if (devices[i].parent == card - devices) return 1;
    return 0;
}

int nvmlInitWithFlags(unsigned flags) { if (!init_error) sessions++; return init_error; }
int nvmlShutdown(void) { NEEDS_INIT; sessions--; return OK; }
const char *nvmlErrorString(int code) { return "stand-in error"; }

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    NEEDS_INIT;
    snprintf(text, size, "580.65.06");
    return OK;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    NEEDS_INIT;
    *count = 0;
    for (int i = 0; i < device_count; i++) *count += devices[i].parent < 0;
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **handle) {
    NEEDS_INIT;
    for (int i = 0; i < device_count; i++)
        if (devices[i].parent < 0 && index-- == 0) {
            *handle = &devices[i];
            return devices[i].handle_error;
        }
    return NOT_FOUND;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Device **handle) {
    NEEDS_INIT;
    for (int i = 0; i < device_count; i++)
        if (!strcmp(devices[i].uuid, uuid)) {
            *handle = &devices[i];
            return devices[i].handle_error;
        }
    return NOT_FOUND;
}

int nvmlDeviceGetName(Device *d, char *text, unsigned size) { snprintf(text, size, "%s", d->name); return OK; }
int nvmlDeviceGetUUID(Device *d, char *text, unsigned size) { snprintf(text, size, "%s", d->uuid); return OK; }

int nvmlDeviceGetCudaComputeCapability(Device *d, int *major, int *minor) {
    *major = d->major, *minor = 0;
    return d->parent < 0 ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMemoryInfo(Device *d, struct { bytes total, free, used; } *memory) {
    NEEDS_INIT;
    if (is_partitioned(d)) return 4; /* no permission: the aggregate needs privileges */
    memory->total = d->total;
    memory->used = d->used + d->reserved;
    memory->free = d->total - memory->used;
    return d->memory_error;
}

int nvmlDeviceGetMemoryInfo_v2(Device *d, struct { unsigned version; bytes total, reserved, free, used; } *memory) {
    NEEDS_INIT;
    if (!has_memory_v2) return 13; /* function not found */
    if (memory->version != 0x02000028) return WRONG_VERSION;
    memory->total = d->total, memory->reserved = d->reserved, memory->used = d->used;
    memory->free = d->total - d->reserved - d->used;
    return d->memory_error;
}

int nvmlDeviceGetMigMode(Device *d, unsigned *current, unsigned *pending) {
    *current = *pending = is_partitioned(d);
    return d->major >= 8 ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(Device *d, unsigned *count) { *count = 7; return OK; }
int nvmlDeviceGetGpuInstanceId(Device *d, unsigned *id) { *id = d->slot + 1; return OK; }
int nvmlDeviceGetComputeInstanceId(Device *d, unsigned *id) { *id = 0; return OK; }

int nvmlDeviceGetMigDeviceHandleByIndex(Device *card, unsigned slot, Device **handle) {
    for (int i = 0; i < device_count; i++)
        if (devices[i].parent == card - devices && devices[i].slot == slot) {
            *handle = &devices[i];
            return OK;
        }
    return NOT_FOUND;
}
