// The whole aclnn sequence in C++: im2col of an image, addr on its result, then addr in place.
//
//     opwire toolkit toolkit
//     c++ aclnn_sequence.cpp -Itoolkit/include -Ltoolkit/lib64 -lascendcl -lnnopbase -lopapi
//     opwire run ./a.out

#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <vector>

#include "acl/acl.h"
#include "aclnnop/aclnn_addr.h"
#include "aclnnop/aclnn_im2col.h"

namespace {

void check(int status) {
    if (status != ACL_SUCCESS) {
        std::fprintf(stderr, "error %d: %s\n", status, aclGetRecentErrMsg());
        std::exit(EXIT_FAILURE);
    }
}

// Device memory that holds float32 values, and a row-major tensor that describes it.
struct Operand {
    void *memory = nullptr;
    aclTensor *tensor = nullptr;
    std::vector<int64_t> shape;
    size_t bytes;

    Operand(const std::vector<float> &values, const std::vector<int64_t> &extents)
        : shape(extents), bytes(values.size() * sizeof(float)) {
        check(aclrtMalloc(&memory, bytes, ACL_MEM_MALLOC_HUGE_FIRST));
        check(aclrtMemcpy(memory, bytes, values.data(), bytes, ACL_MEMCPY_HOST_TO_DEVICE));
        std::vector<int64_t> strides(shape.size(), 1);
        for (size_t axis = shape.size() - 1; axis > 0; axis--) {
            strides[axis - 1] = strides[axis] * shape[axis];
        }
        tensor = aclCreateTensor(shape.data(), shape.size(), aclDataType::ACL_FLOAT, strides.data(),
                                 0, aclFormat::ACL_FORMAT_ND, shape.data(), shape.size(), memory);
    }
    Operand(const Operand &) = delete;

    ~Operand() {
        check(aclDestroyTensor(tensor));
        check(aclrtFree(memory));
    }

    void print(const char *name) const {
        std::vector<float> values(bytes / sizeof(float));
        check(aclrtMemcpy(values.data(), bytes, memory, bytes, ACL_MEMCPY_DEVICE_TO_HOST));
        std::printf("%s:", name);
        for (float value : values) std::printf(" %g", value);
        std::printf("\n");
    }
};

std::vector<float> counting(size_t count) {
    std::vector<float> values(count);
    std::iota(values.begin(), values.end(), 0.0f);
    return values;
}

// The second phase, with the workspace that the first asked for.
template <typename Operator>
void launch(Operator second_phase, uint64_t size, aclOpExecutor *executor, aclrtStream stream) {
    void *workspace = nullptr;
    if (size > 0) check(aclrtMalloc(&workspace, size, ACL_MEM_MALLOC_HUGE_FIRST));
    check(second_phase(workspace, size, executor, stream));
    check(aclrtSynchronizeStream(stream));
    if (workspace) check(aclrtFree(workspace));
}

void compute(aclrtStream stream) {
    uint64_t size = 0;
    aclOpExecutor *executor = nullptr;

    Operand image(counting(12), {2, 2, 3}), columns(std::vector<float>(32), {8, 4});
    const int64_t one[] = {1, 1}, two[] = {2, 2};
    aclIntArray *ones = aclCreateIntArray(one, 2), *twos = aclCreateIntArray(two, 2);
    check(aclnnIm2colGetWorkspaceSize(image.tensor, /*kernelSize=*/twos, /*dilation=*/ones,
                                      /*padding=*/ones, /*stride=*/twos, columns.tensor, &size,
                                      &executor));
    launch(aclnnIm2col, size, executor, stream);
    columns.print("im2col");

    Operand vec1(counting(8), {8}), vec2(counting(4), {4}), sum(std::vector<float>(32), {8, 4});
    float beta_value = 0.5f, alpha_value = 100.0f;
    aclScalar *beta = aclCreateScalar(&beta_value, aclDataType::ACL_FLOAT);
    aclScalar *alpha = aclCreateScalar(&alpha_value, aclDataType::ACL_FLOAT);
    check(aclnnAddrGetWorkspaceSize(columns.tensor, vec1.tensor, vec2.tensor, beta, alpha,
                                    sum.tensor, &size, &executor));
    launch(aclnnAddr, size, executor, stream);
    sum.print("addr");

    check(aclnnInplaceAddrGetWorkspaceSize(sum.tensor, vec1.tensor, vec2.tensor, beta, alpha, &size,
                                           &executor));
    launch(aclnnInplaceAddr, size, executor, stream);
    sum.print("addr in place");

    check(aclDestroyIntArray(ones));
    check(aclDestroyIntArray(twos));
    check(aclDestroyScalar(beta));
    check(aclDestroyScalar(alpha));
}

}  // namespace

int main() {
    check(aclInit(nullptr));
    check(aclrtSetDevice(0));
    aclrtStream stream = nullptr;
    check(aclrtCreateStream(&stream));
    compute(stream);
    check(aclrtDestroyStream(stream));
    check(aclrtResetDevice(0));
    check(aclFinalize());
}
