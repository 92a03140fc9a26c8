/* For aclnn_from_c.py: prints the seconds that CALLS two-phase calls take, with their descriptors.
 * Each call's tensors start STEP elements after those of the call before. */
#include <stdio.h>
#include <time.h>

#include "acl/acl.h"
#include "aclnnop/aclnn_add.h"

static void check(int status) {
    if (status) fprintf(stderr, "%s\n", aclGetRecentErrMsg()), exit(1);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static double timed(long calls, long step, aclrtStream stream) {
    int64_t shape[] = {4, 4}, strides[] = {4, 1};
    float one = 1, *memory;
    check(aclrtMalloc((void **)&memory, 4 * (calls + 48), ACL_MEM_MALLOC_HUGE_FIRST));
    double start = now();
    for (long call = 0; call < calls; call++) {
        aclTensor *x[3];
        for (int i = 0; i < 3; i++)
            x[i] = aclCreateTensor(shape, 2, ACL_FLOAT, strides, 0, ACL_FORMAT_ND, shape, 2,
                                   memory + call * step + 16 * i);
        aclScalar *alpha = aclCreateScalar(&one, ACL_FLOAT);
        uint64_t size;
        aclOpExecutor *executor;
        check(aclnnAddGetWorkspaceSize(x[0], x[1], alpha, x[2], &size, &executor));
        check(aclnnAdd(NULL, size, executor, stream));
        for (int i = 0; i < 3; i++) aclDestroyTensor(x[i]);
        aclDestroyScalar(alpha);
    }
    check(aclrtSynchronizeStream(stream));
    return now() - start;
}

int main(int count, char **arguments) {
    if (count != 3) return 2;
    aclrtStream stream;
    check(aclInit(NULL) || aclrtSetDevice(0) || aclrtCreateStream(&stream));
    timed(100, 0, stream);
    printf("%.9f\n", timed(atol(arguments[1]), atol(arguments[2]), stream));
    return aclFinalize();
}
