/* What test_toolkit.py runs: each argument names a function here. */
#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "acl/acl.h"
#include "aclnnop/aclnn_add.h"
#include "aclnnop/aclnn_cat.h"
#include "aclnnop/aclnn_index_select.h"
#include "aclnnop/aclnn_mm.h"
#include "aclnnop/aclnn_mul.h"
#include "aclnnop/aclnn_trans_matmul_weight.h"

#define REQUIRE(condition) \
    if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, aclGetRecentErrMsg()), exit(1)
#define OK(call) REQUIRE((call) == 0)
#define FAILS(call, status, reason) \
    REQUIRE((call) == status && strstr(aclGetRecentErrMsg(), reason))

#define TO_DEVICE ACL_MEMCPY_HOST_TO_DEVICE
#define TO_HOST ACL_MEMCPY_DEVICE_TO_HOST
#define ON_DEVICE ACL_MEMCPY_DEVICE_TO_DEVICE

static _Thread_local uint64_t size;
static _Thread_local aclOpExecutor *executor;

static float *on_device(size_t count) {
    void *memory;
    OK(aclrtMalloc(&memory, count * sizeof(float), ACL_MEM_MALLOC_HUGE_FIRST));
    return memory;
}

static float at(const float *element) {
    float value;
    OK(aclrtMemcpy(&value, 4, element, 4, TO_HOST));
    return value;
}

static aclTensor *vector(float *memory, int64_t length) {
    return aclCreateTensor(&length, 1, ACL_FLOAT, NULL, 0, ACL_FORMAT_ND, NULL, 0, memory);
}

static int plan_addition(float *memory, int64_t length, float amount) {
    float one = 1;
    aclTensor *x = vector(memory, length);
    aclScalar *other = aclCreateScalar(&amount, ACL_FLOAT);
    aclScalar *alpha = aclCreateScalar(&one, ACL_FLOAT);
    int status = aclnnInplaceAddsGetWorkspaceSize(x, other, alpha, &size, &executor);
    OK(aclDestroyTensor(x) | aclDestroyScalar(other) | aclDestroyScalar(alpha));
    return status;
}

static int add(float *memory, int64_t length, float amount, aclrtStream stream) {
    int status = plan_addition(memory, length, amount);
    return status ? status : aclnnInplaceAdds(NULL, size, executor, stream);
}

static void handles(void) {
    float *memory = on_device(4);
    aclTensor *x = vector(memory, 4), *gone = vector(memory, 4);
    OK(aclDestroyTensor(gone));
    aclTensor *in_its_slot = vector(memory, 4), *made_up = (aclTensor *)&size;
    FAILS(aclDestroyTensor(gone), 161002, "destroyed");
    FAILS(aclDestroyTensor(NULL), 161001, "null");
    FAILS(aclDestroyScalar((aclScalar *)x), 161002, "kind");
    FAILS(aclnnMulGetWorkspaceSize(x, gone, x, &size, &executor), 161002, "other has been");
    FAILS(aclnnMulGetWorkspaceSize(made_up, x, x, &size, &executor), 161002, "no handle");
    FAILS(aclnnMulGetWorkspaceSize(gone, x, NULL, &size, &executor), 161001, "out is null");
    FAILS(aclnnMulGetWorkspaceSize(x, x, x, NULL, &executor), 161001, "null");
    FAILS(aclSetAclOpExecutorRepeatable(NULL), 561103, "null");
    FAILS(aclCreateScalar(NULL, ACL_FLOAT), NULL, "value is null");
    FAILS(aclCreateIntArray((int64_t *)&size, UINT64_MAX), NULL, "too large");
    const char *earlier = aclGetRecentErrMsg();
    FAILS(aclrtCreateStream(NULL), 100000, "stream is null");
    REQUIRE(strstr(earlier, "too large"));

    OK(aclnnMulGetWorkspaceSize(x, in_its_slot, x, &size, &executor));
    FAILS(aclnnAdd(NULL, 0, executor, NULL), 161002, "another operator's");
    FAILS(aclnnMul(NULL, 0, NULL, NULL), 161001, "null");
    FAILS(aclnnMul(NULL, 0, executor, &size), 161002, "not known");
    OK(aclnnMul(NULL, 0, executor, NULL));
    FAILS(aclnnMul(NULL, 0, executor, NULL), 161002, "spent");

    const aclTensor *parts[] = {vector(memory + 2, 2), vector(memory, 2)};
    aclTensorList *list = aclCreateTensorList(parts, 2);
    OK(add(memory, 1, 7, NULL));
    OK(aclnnCatGetWorkspaceSize(list, 0, x, &size, &executor));
    OK(aclDestroyTensorList(list) | aclnnCat(NULL, 0, executor, NULL));
    REQUIRE(at(memory) == 0 && at(memory + 2) == 7);
    FAILS(aclDestroyTensor(parts[0]), 161002, "destroyed");
}

/* A call that has been accepted many times is checked again once its memory or stream has gone. */
static void repeats(void) {
    float *memory = on_device(4);
    aclrtStream stream;
    OK(aclrtCreateStream(&stream));
    for (int i = 0; i < 500; i++) OK(add(memory + 1, 3, 2, stream));
    REQUIRE(at(memory) == 0 && at(memory + 3) == 1000);
    OK(aclrtDestroyStream(stream));
    FAILS(add(memory + 1, 3, 2, stream), 161002, "not known");
    OK(aclSetAclOpExecutorRepeatable(executor));
    for (int i = 0; i < 3; i++) OK(aclnnInplaceAdds(NULL, 0, executor, NULL));
    REQUIRE(at(memory + 3) == 1006);
    OK(aclrtFree(memory));
    FAILS(aclnnInplaceAdds(NULL, 0, executor, NULL), 161002, "not live");
    OK(aclDestroyAclOpExecutor(executor));
    FAILS(add(memory + 1, 3, 2, NULL), 161002, "not live");
}

static void memory(void) {
    float *device = on_device(4), host[4] = {1, 2, 3, 4}, *pinned;
    FAILS(plan_addition(device + 1, 4, 1), 161002, "bytes 4 to 20 of an allocation of 16");
    FAILS(plan_addition(host, 4, 1), 161002, "not live device memory");
    FAILS(aclrtMemcpy(device, 8, host, 16, TO_DEVICE), 100000, "destMax");
    FAILS(aclrtMemcpy(device, 64, host, 64, TO_DEVICE), 100000, "outside its allocation");
    FAILS(aclrtMemcpy(host, 16, device + 1, 16, TO_HOST), 100000, "outside its allocation");
    FAILS(aclrtMemcpy(NULL, 16, device, 16, TO_HOST), 100000, "dst is null");
    FAILS(aclrtMemcpy(device, 16, device, 16, TO_DEVICE), 100000, "not host memory");
    FAILS(aclrtMemcpy((void *)"in read-only memory", 16, device, 16, TO_HOST), 100000, "not host");
    FAILS(plan_addition(NULL, 4, 1), 161001, "address in selfRef is null");
    FAILS(aclrtMemset(host, SIZE_MAX, 0, SIZE_MAX), 100000, "no memory is larger");
    size_t huge = (size_t)1 << 46;
    FAILS(aclrtMemcpy(host, huge, (void *)8, huge, ACL_MEMCPY_HOST_TO_HOST), 100000, "not host");
    FAILS(aclrtMemset(device, 20, 0, 20), 100000, "outside its allocation");
    REQUIRE(at(device) == 0 && host[0] == 1);
    OK(aclrtMemcpy(device, 0, host, 0, TO_DEVICE));
    OK(aclrtMemcpy(host + 3, SIZE_MAX, host + 3, 4, ACL_MEMCPY_HOST_TO_HOST));
    FAILS(aclrtMalloc((void **)&pinned, SIZE_MAX, ACL_MEM_MALLOC_HUGE_FIRST), 207001, "larger");

    OK(aclrtMallocHost((void **)&pinned, 16));
    OK(aclrtMemcpy(pinned, 16, host, 16, ACL_MEMCPY_HOST_TO_HOST));
    OK(aclrtMemcpyAsync(device, 16, pinned, 16, TO_DEVICE, NULL));
    OK(aclrtMemset(device, 4, 0, 4) | aclrtMemset(pinned + 3, 4, 0, 4));
    REQUIRE(at(device) == 0 && at(device + 3) == 4 && pinned[2] == 3 && pinned[3] == 0);
    FAILS(aclrtMemcpy(pinned + 1, 16, device, 16, TO_HOST), 100000, "outside its allocation");
    OK(aclrtFreeHost(pinned));
    FAILS(aclrtFreeHost(pinned), 107000, "not live");

    float *unaligned = (float *)((char *)device + 1);
    OK(aclrtMemcpy(unaligned, 8, host, 8, TO_DEVICE));
    OK(add(unaligned, 2, 10, NULL));
    REQUIRE(at(unaligned) == 11 && at(unaligned + 1) == 12 && at(device + 3) == 4);

    size_t free_bytes, all;
    OK(aclrtGetMemInfo(ACL_HBM_MEM, &free_bytes, &all));
    REQUIRE(0 < free_bytes && free_bytes < all);
}

static void options(void) {
    float *device, host[2] = {1, 2};
    aclrtStream stream;
    aclrtEvent event;
    int policy = ACL_MEM_MALLOC_HUGE_FIRST_P2P | ACL_MEM_TYPE_HIGH_BAND_WIDTH;
    OK(aclrtMalloc((void **)&device, 16, policy));
    OK(aclrtCreateStreamWithConfig(&stream, 0, ACL_STREAM_FAST_LAUNCH | ACL_STREAM_FAST_SYNC));
    OK(aclrtCreateEventExWithFlag(&event, ACL_EVENT_SYNC | ACL_EVENT_TIME_LINE));
    OK(aclrtMemcpyAsync(device, 8, host, 8, ACL_MEMCPY_DEFAULT, stream));
    OK(aclrtMemcpyAsync(device + 2, 4, device + 1, 4, ACL_MEMCPY_DEFAULT, stream));
    OK(aclrtMemcpyAsync(device + 3, 4, device, 4, ACL_MEMCPY_INNER_DEVICE_TO_DEVICE, stream));
    OK(aclrtRecordEvent(event, stream) || aclrtSynchronizeEvent(event));
    OK(aclrtMemcpy(host, 8, device + 2, 8, ACL_MEMCPY_DEFAULT));
    REQUIRE(host[0] == 2 && host[1] == 1);
    FAILS(aclrtCreateStreamWithConfig(&stream, 8, 0), 100000, "priority is 8");
    FAILS(aclrtCreateEventWithFlag(&event, 0x40), 100000, "flag is 0x40");
}

static void mappings(void) {
    aclrtPhysicalMemProp prop = {.location = {0, ACL_MEM_LOCATION_TYPE_DEVICE}};
    size_t granule;
    aclrtDrvMemHandle pieces[3];
    float *range;
    OK(aclrtMemGetAllocationGranularity(&prop, ACL_RT_MEM_ALLOC_GRANULARITY_MINIMUM, &granule));
    OK(aclrtReserveMemAddress((void **)&range, 3 * granule, 0, NULL, 0));
    float *second = range + granule / 4, *third = second + granule / 4;
    for (int i = 0; i < 3; i++) OK(aclrtMallocPhysical(&pieces[i], granule, &prop, 0));
    OK(aclrtMapMem(range, granule, 0, pieces[0], 0));
    OK(add(second - 1, 1, 1, NULL));
    FAILS(add(second - 1, 2, 1, NULL), 161002, "of an allocation");
    FAILS(aclrtMapMem(range, granule, 0, pieces[1], 0), 107000, "unmapped");
    OK(aclrtMapMem(second, granule, 0, pieces[1], 0));
    OK(add(second - 1, 2, 10, NULL));
    OK(add(second - 1, 1, 1, NULL));
    REQUIRE(at(second - 1) == 12 && at(second) == 10);
    /* The contents go with the handle. */
    OK(aclrtUnmapMem(second));
    OK(aclrtMapMem(third, granule, 0, pieces[1], 0));
    OK(aclrtMapMem(second, granule, 0, pieces[2], 0));
    OK(add(third - 1, 2, 100, NULL));
    REQUIRE(at(second - 1) == 12 && at(second) == 0 && at(third - 1) == 100 && at(third) == 110);
    FAILS(aclrtFree(range), 107000, "not mapped");
    FAILS(aclrtReleaseMemAddress(range), 107000, "aclrtUnmapMem");
    for (int i = 0; i < 3; i++)
        OK(aclrtUnmapMem(range + i * granule / 4) | aclrtFreePhysical(pieces[i]));
    OK(aclrtReleaseMemAddress(range));
}

static void weights(void) {
    float *memory = on_device(8);
    int64_t shape[] = {2, 2};
    aclTensor *plain =
        aclCreateTensor(shape, 2, ACL_FLOAT, NULL, 0, ACL_FORMAT_ND, NULL, 0, memory);
    aclTensor *out = aclCreateTensor(shape, 2, ACL_FLOAT, NULL, 4, ACL_FORMAT_ND, NULL, 0, memory);
    aclTensor *blocked =
        aclCreateTensor(shape, 2, ACL_FLOAT, NULL, 0, ACL_FORMAT_FRACTAL_NZ, NULL, 0, memory);
    OK(aclnnCalculateMatmulWeightSizeV2(aclCreateIntArray(shape, 2), ACL_FLOAT16, &size));
    REQUIRE(size == 4);
    OK(add(memory, 4, 3, NULL));
    FAILS(aclnnMmGetWorkspaceSize(plain, blocked, out, 0, &size, &executor), 161002, "FRACTAL_NZ");
    OK(aclnnTransMatmulWeightGetWorkspaceSize(plain, &size, &executor));
    OK(aclnnTransMatmulWeight(NULL, size, executor, NULL));
    OK(aclnnMmGetWorkspaceSize(plain, blocked, out, 0, &size, &executor));
    OK(aclnnMm(NULL, size, executor, NULL));
    REQUIRE(at(memory + 7) == 18);
}

static void captures(void) {
    float *memory = on_device(2), host = 0;
    aclrtStream stream;
    aclmdlRI model;
    OK(aclrtCreateStream(&stream));
    OK(aclmdlRICaptureBegin(stream, ACL_MODEL_RI_CAPTURE_MODE_GLOBAL));
    for (int i = 0; i < 3; i++) OK(add(memory, 1, 1, stream));
    OK(aclrtMemcpyAsync(memory + 1, 4, memory, 4, ON_DEVICE, stream));
    FAILS(aclrtMemcpyAsync(memory, 4, &host, 4, TO_DEVICE, stream), 100000, "captured");
    OK(aclmdlRICaptureEnd(stream, &model));
    REQUIRE(at(memory) == 0);
    for (int i = 0; i < 2; i++) OK(aclmdlRIExecuteAsync(model, stream));
    REQUIRE(at(memory + 1) == 6);
    OK(aclmdlRIDestroy(model));
}

static void *count_up(void *memory) {
    for (int i = 0; i < 200; i++) OK(add(memory, 1, 1, NULL));
    REQUIRE(!*aclGetRecentErrMsg());
    return NULL;
}

/* What one thread has queued is seen by the thread that joins it. */
static void threads(void) {
    float *memory = on_device(1);
    pthread_t workers[4];
    FAILS(aclrtFree(NULL), 100000, "null");
    for (int i = 0; i < 4; i++) OK(pthread_create(&workers[i], NULL, count_up, memory));
    for (int i = 0; i < 4; i++) OK(pthread_join(workers[i], NULL));
    REQUIRE(at(memory) == 800);
}

static void devices(void) {
    uint32_t count;
    int32_t current;
    aclrtStream stream;
    aclrtEvent event;
    aclrtContext context;
    float *first = on_device(1);
    OK(aclrtGetDeviceCount(&count) | aclrtCreateEvent(&event));
    OK(add(first, 1, 5, NULL) || aclrtRecordEvent(event, NULL));
    FAILS(aclrtSetDevice(2), 107001, "OPWIRE_DEVICES");
    OK(aclrtCreateContext(&context, 1) || aclrtGetDevice(&current) || aclrtCreateStream(&stream));
    REQUIRE(count == 2 && current == 1);
    float *second = on_device(1);
    OK(aclrtStreamWaitEvent(stream, event));
    OK(aclrtMemcpyAsync(second, 4, first, 4, ON_DEVICE, stream) || add(second, 1, 5, stream));
    OK(aclrtSynchronizeStreamWithTimeout(stream, 60000));
    REQUIRE(at(first) == 5 && at(second) == 10);
    FAILS(add(first, 1, 5, stream), 161002, "different devices");
    aclTensor *x = vector(first, 1), *y = vector(second, 1);
    FAILS(aclnnMulGetWorkspaceSize(x, y, y, &size, &executor), 161002, "different");
    /* Only the last reset releases a device, and no other with it. */
    OK(aclrtSetDevice(1) || aclrtResetDevice(1));
    REQUIRE(at(second) == 10);
    OK(aclrtDestroyContext(context) || aclrtSetDevice(0));
    FAILS(aclrtFree(second), 107000, "not live");
    REQUIRE(at(first) == 5);
}

static bool ends_well(pid_t child) {
    int status;
    return waitpid(child, &status, 0) == child && status == 0;
}

static void forks(void) {
    float *memory = on_device(1);
    for (int i = 0; i < 2; i++) OK(add(memory, 1, 1, NULL));
    pid_t child = fork();
    if (!child) _exit(add(memory, 1, 1, NULL) != 361001 || !strstr(aclGetRecentErrMsg(), "parent"));
    REQUIRE(ends_well(child) && at(memory) == 2);
}

static void *churn(void *is_over) {
    while (!*(atomic_bool *)is_over) aclDestroyTensor(vector(NULL, 1));
    return NULL;
}

/* The library leaves a program's children, their locks and their files alone. */
static void children(void) {
    REQUIRE(waitpid(-1, NULL, WNOHANG) == -1 && errno == ECHILD);
    pid_t child = fork();
    if (!child) {
        int files[16];
        for (int i = 0; i < 16; i++) files[i] = dup(STDERR_FILENO);
        pid_t grandchild = fork();
        for (int i = 0; i < 16; i++) REQUIRE(fcntl(files[i], F_GETFD) >= 0);
        _exit(grandchild && !ends_well(grandchild));
    }
    REQUIRE(ends_well(child));

    pthread_t other;
    atomic_bool is_over = false;
    OK(pthread_create(&other, NULL, churn, &is_over));
    for (int i = 0; i < 20; i++) {
        /* It allocates nothing, since a sanitizer's own locks do not survive a fork. */
        if (!(child = fork())) alarm(10), _exit(aclDestroyTensor(NULL) != 161001);
        REQUIRE(ends_well(child));
    }
    is_over = true;
    OK(pthread_join(other, NULL));
}

/* An index is found to be out of range only when the work runs. */
static void failures(void) {
    float *memory = on_device(4);
    int64_t one = 1, place = 0, *places = (int64_t *)on_device(2);
    aclTensor *index = aclCreateTensor(&one, 1, ACL_INT64, NULL, 0, ACL_FORMAT_ND, NULL, 0, places);
    aclTensor *x = vector(memory, 2), *out = vector(memory + 2, 1);
    aclrtStream stream;
    OK(aclrtCreateStream(&stream) || add(memory, 2, 3, stream));
    for (int i = 0; i < 4; i++, place = i == 2 ? 9 : 0) {
        OK(aclrtMemcpy(places, 8, &place, 8, TO_DEVICE));
        OK(aclnnIndexSelectGetWorkspaceSize(x, 0, index, out, &size, &executor));
        OK(aclnnIndexSelect(NULL, size, executor, stream));
        REQUIRE(aclrtSynchronizeStream(stream) == (place ? 107000 : 0));
    }
    REQUIRE(at(memory) == 3 && at(memory + 2) == 3);
}

static void halves(void) {
    for (int bits = 0; bits < 0x7c00; bits++) {
        float value = aclFloat16ToFloat(bits), next = aclFloat16ToFloat(bits + 1);
        REQUIRE(aclFloatToFloat16(value) == bits && aclFloatToFloat16(-value) == (bits | 0x8000));
        REQUIRE(aclFloatToFloat16((value + next) / 2) == bits + bits % 2);
    }
    REQUIRE(aclFloat16ToFloat(0x3c00) == 1 && aclFloat16ToFloat(1) == 0x1p-24f);
    REQUIRE(aclFloat16ToFloat(0x7bff) == 65504 && isnan(aclFloat16ToFloat(aclFloatToFloat16(NAN))));
}

static void pause_for_the_test(void) {
    puts("ready");
    fflush(stdout);
    getchar();
}

/* The test stops or ends the server during the first pause. */
static void outage(void) {
    float *memory = on_device(4);
    OK(add(memory, 1, 1, NULL) || aclrtSynchronizeDevice());
    pause_for_the_test();
    for (int i = 0; i < 40; i++) add(memory + i % 4, 1, 1, NULL);
    pause_for_the_test();
    int status = aclrtSynchronizeDevice();
    printf("%d %s\n", status, status ? aclGetRecentErrMsg() : at(memory) == 11 ? "right" : "wrong");
}

static float *total;

static void *set_up(void *planned) {
    OK(aclInit(NULL) || aclrtSetDevice(0) || plan_addition(total = on_device(1), 1, 1));
    OK(aclSetAclOpExecutorRepeatable(executor) || aclnnInplaceAdds(NULL, 0, executor, NULL));
    *(aclOpExecutor **)planned = executor;
    return NULL;
}

/* The only thread that has waited for anything ends. The main one queues more than sockets hold. */
static int inherit_an_executor(void) {
    pthread_t first;
    alarm(60);
    OK(pthread_create(&first, NULL, set_up, &executor) || pthread_join(first, NULL));
    REQUIRE(fcntl(STDIN_FILENO, F_GETFD) < 0 && fcntl(STDOUT_FILENO, F_GETFD) < 0);
    for (int i = 0; i < 2000; i++) OK(aclnnInplaceAdds(NULL, 0, executor, NULL));
    return at(total) != 2001;
}

#define SCENARIO(name) if (!strcmp(*argument, #name)) name(), puts(#name)

int main(int count, char **argument) {
    if (count == 1) return inherit_an_executor();
    OK(aclInit(NULL) || aclrtSetDevice(0));
    while (argument++, --count) {
        SCENARIO(handles);
        SCENARIO(repeats);
        SCENARIO(memory);
        SCENARIO(options);
        SCENARIO(mappings);
        SCENARIO(weights);
        SCENARIO(captures);
        SCENARIO(threads);
        SCENARIO(devices);
        SCENARIO(forks);
        SCENARIO(children);
        SCENARIO(failures);
        SCENARIO(halves);
        SCENARIO(outage);
    }
    return aclFinalize();
}
