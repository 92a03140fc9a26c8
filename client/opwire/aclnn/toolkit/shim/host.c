/* What happens in the program's own memory. */
#include <math.h>
#include <sys/mman.h>

#include "shim.h"

/* Programs choose their code by this name. */
const char *aclrtGetSocName(void) { return "Ascend910B1"; }

aclnnStatus aclnnInit(const char *configPath) {
    (void)configPath; /* it is for Ascend's own tools */
    return ACLNN_SUCCESS;
}

aclnnStatus aclnnFinalize(void) { return ACLNN_SUCCESS; }

/* Python keeps the list of these, to check copies against and to refuse a second free. */
aclError aclrtMallocHost(void **hostPtr, size_t size) {
    if (!hostPtr) return opw_refuse(ACL_ERROR_INVALID_PARAM, __func__, "hostPtr is null");
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) memory = NULL;
    aclError status = opw_aclrtMallocHost(memory, size);
    if (!status) *hostPtr = memory;
    else if (memory) munmap(memory, size);
    return status;
}

aclError aclrtFreeHost(void *hostPtr) {
    size_t size;
    aclError status = opw_aclrtFreeHost(hostPtr, &size);
    if (!status) munmap(hostPtr, size);
    return status;
}

float aclFloat16ToFloat(aclFloat16 value) {
    int exponent = value >> 10 & 31, fraction = value & 1023;
    float magnitude = exponent == 31 ? (fraction ? NAN : INFINITY)
                      : exponent     ? ldexpf((float)(fraction + 1024), exponent - 25)
                                     : ldexpf((float)fraction, -24);
    return value & 0x8000 ? -magnitude : magnitude;
}

aclFloat16 aclFloatToFloat16(float value) {
    int sign = signbit(value) ? 0x8000 : 0;
    float magnitude = fabsf(value);
    if (isnan(value)) return (aclFloat16)(sign | 0x7e00);
    if (magnitude >= 65520) return (aclFloat16)(sign | 0x7c00);
    int exponent = magnitude < 0x1p-14f ? -14 : ilogbf(magnitude);
    /* The leading bit, and any carry from rounding, add to the exponent's field. */
    int significand = (int)nearbyintf(ldexpf(magnitude, 10 - exponent));
    return (aclFloat16)(sign | (((exponent + 14) << 10) + significand));
}
