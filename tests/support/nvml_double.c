/* A stand-in for libnvidia-ml.so.1. Its readings live in the file named by NVML_DOUBLE_STATE,
 * which a test changes while the library is in use. nvml.py generates state.h. */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <fcntl.h>
#include <math.h>
#include <nvml.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "state.h"

#define MIB 1048576ULL
#define MIG_POSITIONS 7

/* A handle is a card, or one of its slices. */
struct nvmlDevice_st { int gpu, slice; };
struct nvmlEventSet_st { int gpu; long long next; };
struct nvmlGpmSample_st { int gpu, instance; double time; };

static volatile struct Driver *driver;
static struct nvmlDevice_st handles[MAX_GPUS][MIG_POSITIONS + 1];

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

#define GPU(device) \
    volatile struct Gpu *gpu = &driver->gpus[(device)->gpu]; \
    while (gpu->hang || driver->hang) usleep(10000); \
    if (gpu->crash) abort(); \
    if (gpu->error) return gpu->error
/* A reading that the test set to None is not supported. */
#define NEED(value) if (isnan(value)) return NVML_ERROR_NOT_SUPPORTED
#define GETTER(name, type, value, scale) \
    nvmlReturn_t name(nvmlDevice_t device, type *out) { \
        GPU(device); NEED(gpu->value); *out = llround(gpu->value * scale); return NVML_SUCCESS; \
    }

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    int file = open(getenv("NVML_DOUBLE_STATE"), O_RDWR);
    driver = mmap(NULL, sizeof *driver, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (driver == MAP_FAILED) return NVML_ERROR_DRIVER_NOT_LOADED;
    driver->pids[driver->inits++ % MAX_PIDS] = getpid();
    while (driver->hang) usleep(10000);
    return driver->error;
}

nvmlReturn_t nvmlShutdown(void) { driver->shutdowns++; return NVML_SUCCESS; }
const char *nvmlErrorString(nvmlReturn_t code) { return "error in the double"; }

nvmlReturn_t nvmlSystemGetDriverVersion(char *text, unsigned length) {
    snprintf(text, length, "%s", (char *)driver->version);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    while (driver->hang) usleep(10000);
    *count = driver->count;
    return driver->error;
}

static nvmlDevice_t handle(int gpu, int slice) {
    handles[gpu][slice + 1] = (struct nvmlDevice_st){gpu, slice};
    return &handles[gpu][slice + 1];
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
    if (index >= driver->count) return NVML_ERROR_INVALID_ARGUMENT;
    GPU(*device = handle(index, -1));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *text, unsigned length) {
    GPU(device);
    if (device->slice < 0) snprintf(text, length, "%s", (char *)gpu->uuid);
    else snprintf(text, length, "MIG-%d-%d", device->gpu, device->slice);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *text, unsigned length) {
    GPU(device);
    if (device->slice < 0) snprintf(text, length, "%s", (char *)gpu->name);
    else snprintf(text, length, "%s MIG %lldg.%.0fgb", (char *)gpu->name,
                  gpu->slices[device->slice].size, gpu->slices[device->slice].total_mib / 1000);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t device, unsigned *minor) {
    GPU(device);
    *minor = gpu->minor;
    return NVML_SUCCESS;
}

GETTER(nvmlDeviceGetPowerUsage, unsigned, watts, 1000)
GETTER(nvmlDeviceGetEnforcedPowerLimit, unsigned, limit_watts, 1000)

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *rates) {
    GPU(device);
    NEED(gpu->mig ? NAN : gpu->utilization);
    *rates = (nvmlUtilization_t){.gpu = gpu->utilization, .memory = 11};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTotalEnergyConsumption(nvmlDevice_t device, unsigned long long *out) {
    GPU(device);
    NEED(gpu->counter_joules);
    long long version;
    do { /* The version is odd while the test changes the rate. */
        version = gpu->version;
        *out = llround((gpu->counter_joules + gpu->counter_watts * (now() - gpu->since)) * 1000);
    } while (version % 2 || version != gpu->version);
    if (!gpu->energy_reads++) gpu->first_millijoules = *out;
    gpu->last_millijoules = *out;
    return NVML_SUCCESS;
}

#ifndef OLD_DRIVER
nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    GPU(device);
    if (memory->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    NEED(gpu->total_mib);
    int whole = device->slice < 0;
    if (whole && gpu->mig && driver->unprivileged) return NVML_ERROR_NO_PERMISSION;
    memory->total = (whole ? gpu->total_mib : gpu->slices[device->slice].total_mib) * MIB;
    memory->used = (whole ? gpu->used_mib : gpu->slices[device->slice].used_mib) * MIB;
    memory->reserved = whole ? gpu->reserved_mib * MIB : 0;
    memory->free = memory->total - memory->used - memory->reserved;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTemperatureV(nvmlDevice_t device, nvmlTemperature_t *out) {
    GPU(device);
    NEED(gpu->celsius);
    out->temperature = gpu->celsius;
    return NVML_SUCCESS;
}
#endif

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    GPU(device);
    NEED(gpu->total_mib);
    if (gpu->mig && driver->unprivileged) return NVML_ERROR_NO_PERMISSION;
    memory->total = gpu->total_mib * MIB;
    memory->used = (gpu->used_mib + gpu->reserved_mib) * MIB;
    memory->free = memory->total - memory->used;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t sensor,
                                      unsigned *celsius) {
    GPU(device);
    NEED(gpu->celsius);
    *celsius = gpu->celsius;
    return NVML_SUCCESS;
}

static double field(volatile struct Gpu *gpu, unsigned id, unsigned scope) {
    int major = 0, minor = 0;
    sscanf((char *)driver->version, "%d.%d", &major, &minor);
    int version = major * 1000 + minor;
    /* Where these ids are not times, they are settings of power smoothing, which can change. */
    if (id >= 269 && id <= 271 && version < 580082) return version < 575000 ? NAN : now() * 1e9;
    if (id >= 251 && id <= 253) {
        if (version < 575000 || version >= 580082) return now() * 1e9;
        id += 269 - 251;
    }
    switch (id) {
    case 74: return gpu->power_cap_seconds * 1e9;
    case 269: return gpu->software_thermal_seconds * 1e9;
    case 270: return gpu->hardware_thermal_seconds * 1e9;
    case 271: return gpu->power_brake_seconds * 1e9;
    case 185: case 186: return (scope ? gpu->module_watts : gpu->watts) * 1000;
    default: return NAN;
    }
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *fields) {
    GPU(device);
    for (nvmlFieldValue_t *f = fields; f < fields + count; f++) {
        double value = field(gpu, f->fieldId, f->scopeId);
        int narrow = f->fieldId == 185 || f->fieldId == 186;
        f->nvmlReturn = isnan(value) ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
        f->valueType = narrow ? NVML_VALUE_TYPE_UNSIGNED_INT : NVML_VALUE_TYPE_UNSIGNED_LONG_LONG;
        f->value.ullVal = isnan(value) ? 0 : llround(value);
        if (narrow) f->value.ullVal |= 0xdeadULL << 32; /* catches the wrong union member */
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, nvmlMemoryErrorType_t type,
                                         nvmlEccCounterType_t counter, unsigned long long *out) {
    GPU(device);
    NEED(gpu->ecc_corrected);
    *out = type == NVML_MEMORY_ERROR_TYPE_CORRECTED ? gpu->ecc_corrected : gpu->ecc_uncorrected;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t device, unsigned *correctable,
                                       unsigned *uncorrectable, unsigned *pending,
                                       unsigned *failed) {
    GPU(device);
    NEED(gpu->mig ? NAN : gpu->rows_correctable);
    *correctable = gpu->rows_correctable;
    *uncorrectable = gpu->rows_uncorrectable;
    *pending = gpu->remap_pending;
    *failed = gpu->remap_failed;
    return NVML_SUCCESS;
}

#ifndef OLD_DRIVER
nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count,
                                                     nvmlProcessInfo_t *out) {
    GPU(device);
    if (device->slice < 0 && gpu->mig && driver->unprivileged) return NVML_ERROR_NO_PERMISSION;
    unsigned room = *count;
    *count = 0;
    for (int n = 0; n < gpu->process_count; n++) {
        struct Process process = gpu->processes[n];
        if (device->slice >= 0 && process.slice != device->slice) continue;
        unsigned long long bytes = ~0ULL;
        if (!isnan(process.used_mib)) bytes = process.used_mib * MIB;
        if (*count < room) out[*count] = (nvmlProcessInfo_t){process.pid, bytes, ~0U, ~0U};
        ++*count;
    }
    return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}
#endif

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending) {
    GPU(device);
    *current = *pending = gpu->mig;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, unsigned *count) {
    *count = MIG_POSITIONS;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned index,
                                                 nvmlDevice_t *slice) {
    GPU(device);
    if (index >= gpu->slice_count) return NVML_ERROR_NOT_FOUND;
    *slice = handle(device->gpu, index);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t device, unsigned *id) {
    GPU(device);
    *id = gpu->slices[device->slice].instance;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetAttributes_v2(nvmlDevice_t device, nvmlDeviceAttributes_t *out) {
    GPU(device);
    out->gpuInstanceSliceCount = 0;
    out->computeInstanceSliceCount = gpu->slices[device->slice].size;
    for (int n = 0; n < gpu->slice_count; n++)
        if (gpu->slices[n].instance == gpu->slices[device->slice].instance)
            out->gpuInstanceSliceCount += gpu->slices[n].size;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set) {
    *set = calloc(1, sizeof **set);
    (*set)->gpu = -1;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types,
                                      nvmlEventSet_t set) {
    GPU(device);
    if (types & nvmlEventTypeXidCriticalError && set->gpu < 0)
        *set = (struct nvmlEventSet_st){device->gpu, gpu->xid_count};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *event, unsigned ms) {
    if (set->gpu < 0 || set->next >= driver->gpus[set->gpu].xid_count) return NVML_ERROR_TIMEOUT;
    event->device = handle(set->gpu, -1);
    event->eventType = nvmlEventTypeXidCriticalError;
    event->eventData = driver->gpus[set->gpu].xids[set->next++ % MAX_XIDS];
    return NVML_SUCCESS;
}

#ifndef OLD_DRIVER
nvmlReturn_t nvmlGpmQueryDeviceSupport(nvmlDevice_t device, nvmlGpmSupport_t *support) {
    GPU(device);
    support->isSupportedDevice = gpu->gpm;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleAlloc(nvmlGpmSample_t *sample) {
    *sample = calloc(1, sizeof **sample);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleFree(nvmlGpmSample_t sample) { free(sample); return NVML_SUCCESS; }

nvmlReturn_t nvmlGpmMigSampleGet(nvmlDevice_t device, unsigned instance, nvmlGpmSample_t sample) {
    GPU(device);
    if (!gpu->gpm) return NVML_ERROR_NOT_SUPPORTED;
    *sample = (struct nvmlGpmSample_st){device->gpu, instance, now()};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleGet(nvmlDevice_t device, nvmlGpmSample_t sample) {
    return nvmlGpmMigSampleGet(device, -1, sample);
}

nvmlReturn_t nvmlGpmMetricsGet(nvmlGpmMetricsGet_t *request) {
    nvmlGpmSample_t first = request->sample1, second = request->sample2;
    if (request->version != NVML_GPM_METRICS_GET_VERSION || !first->time ||
        second->time - first->time < 0.09 || first->instance != second->instance)
        return NVML_ERROR_INVALID_ARGUMENT;
    volatile struct Gpu *gpu = &driver->gpus[second->gpu];
    double busy = gpu->utilization;
    for (int n = 0; n < gpu->slice_count; n++)
        if (gpu->slices[n].instance == second->instance) busy = gpu->slices[n].utilization;
    for (nvmlGpmMetric_t *m = request->metrics; m < request->metrics + request->numMetrics; m++) {
        double part = m->metricId == NVML_GPM_METRIC_GRAPHICS_UTIL     ? 100
                      : m->metricId == NVML_GPM_METRIC_SM_UTIL         ? gpu->sm_when_busy
                      : m->metricId == NVML_GPM_METRIC_ANY_TENSOR_UTIL ? gpu->tensor_when_busy
                      : m->metricId == NVML_GPM_METRIC_DRAM_BW_UTIL    ? gpu->dram_when_busy
                                                                       : NAN;
        m->nvmlReturn = isnan(busy * part) ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
        m->value = isnan(busy * part) ? 0 : busy * part / 100;
    }
    return NVML_SUCCESS;
}
#endif
