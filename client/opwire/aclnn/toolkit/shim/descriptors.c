/* Tensors, scalars, arrays and lists. They only hold their arguments, for Python to check when
 * an operator is given them. arguments.py reads the same words. */
#include <string.h>

#include "shim.h"

enum { MOST_AXES = 32 };

static void *refused(const char *function, const char *reason) {
    opw_refuse(0, function, reason);
    return NULL;
}

aclTensor *aclCreateTensor(const int64_t *viewDims, uint64_t viewDimsNum, aclDataType dataType,
                           const int64_t *stride, int64_t offset, aclFormat format,
                           const int64_t *storageDims, uint64_t storageDimsNum, void *tensorData) {
    (void)storageDims, (void)storageDimsNum; /* the allocation bounds the view */
    if (viewDimsNum && !viewDims) return refused(__func__, "viewDims is null");
    if (viewDimsNum > MOST_AXES) return refused(__func__, "viewDimsNum is more than 32");
    opw_words words;
    opw_begin(&words);
    int64_t head[] = {dataType, format, offset, (int64_t)tensorData, (int64_t)viewDimsNum};
    opw_put_all(&words, head, sizeof head / sizeof *head);
    opw_put_all(&words, viewDims, viewDimsNum);
    if (stride) opw_put_all(&words, stride, viewDimsNum);
    return opw_create(__func__, OPW_TENSOR, &words);
}

aclScalar *aclCreateScalar(void *value, aclDataType dataType) {
    if (!value) return refused(__func__, "value is null");
    if (!aclDataTypeSize(dataType)) return refused(__func__, "dataType is not one that opwire has");
    int64_t held[3] = {dataType};
    memcpy(held + 1, value, aclDataTypeSize(dataType));
    opw_words words;
    opw_begin(&words);
    opw_put_all(&words, held, 3);
    return opw_create(__func__, OPW_SCALAR, &words);
}

static void *create_array(const char *function, opw_kind kind, const void *value, uint64_t size) {
    if (size && !value) return refused(function, "value is null");
    opw_words words;
    opw_begin(&words);
    opw_put_all(&words, value, size);
    return opw_create(function, kind, &words);
}

aclIntArray *aclCreateIntArray(const int64_t *value, uint64_t size) {
    return create_array(__func__, OPW_INT_ARRAY, value, size);
}

aclTensorList *aclCreateTensorList(const aclTensor *const *value, uint64_t size) {
    return create_array(__func__, OPW_TENSOR_LIST, value, size);
}

aclnnStatus aclDestroyTensor(const aclTensor *tensor) {
    return opw_destroy(__func__, OPW_TENSOR, tensor);
}

aclnnStatus aclDestroyScalar(const aclScalar *scalar) {
    return opw_destroy(__func__, OPW_SCALAR, scalar);
}

aclnnStatus aclDestroyIntArray(const aclIntArray *array) {
    return opw_destroy(__func__, OPW_INT_ARRAY, array);
}

aclnnStatus aclDestroyTensorList(const aclTensorList *array) {
    opw_words members;
    opw_begin(&members);
    opw_read(OPW_TENSOR_LIST, array, &members);
    for (size_t i = 0; i < members.count; i++)
        opw_destroy(NULL, OPW_TENSOR, (void *)members.data[i]);
    opw_end(&members);
    return opw_destroy(__func__, OPW_TENSOR_LIST, array);
}

/* Fills in the word at `place`, which goes before a pointer's words. */
static void set_count(opw_words *words, size_t place, const void *handle, bool is_live) {
    if (words->broken) return;
    int64_t missing = handle ? OPW_DESTROYED : OPW_NULL;
    words->data[place] = is_live ? (int64_t)(words->count - place - 1) : missing;
}

static void put_handle(opw_words *words, opw_kind kind, const void *handle) {
    size_t place = words->count;
    opw_put(words, 0);
    set_count(words, place, handle, handle && opw_read(kind, handle, words));
}

void opw_put_tensor(opw_words *words, const aclTensor *x) { put_handle(words, OPW_TENSOR, x); }

void opw_put_scalar(opw_words *words, const aclScalar *x) { put_handle(words, OPW_SCALAR, x); }

void opw_put_int_array(opw_words *words, const aclIntArray *x) {
    put_handle(words, OPW_INT_ARRAY, x);
}

void opw_put_tensor_list(opw_words *words, const aclTensorList *list) {
    opw_words members;
    opw_begin(&members);
    bool is_live = opw_read(OPW_TENSOR_LIST, list, &members);
    size_t place = words->count;
    opw_put(words, 0);
    for (size_t i = 0; i < members.count; i++) opw_put_tensor(words, (void *)members.data[i]);
    words->broken |= members.broken;
    set_count(words, place, list, is_live);
    opw_end(&members);
}

/* Here a prepared weight is not padded. */
aclnnStatus aclnnCalculateMatmulWeightSizeV2(const aclIntArray *tensorShape, aclDataType dataType,
                                             uint64_t *size) {
    (void)dataType;
    if (!size) return opw_refuse(ACLNN_ERR_PARAM_NULLPTR, __func__, "size is null");
    opw_words shape;
    opw_begin(&shape);
    bool is_live = opw_read(OPW_INT_ARRAY, tensorShape, &shape), fits = shape.count >= 2;
    uint64_t elements = 1;
    for (size_t i = 0; i < shape.count; i++)
        fits &= shape.data[i] > 0 && !__builtin_mul_overflow(elements, shape.data[i], &elements);
    opw_end(&shape);
    if (!is_live) return opw_refuse_handle(__func__, tensorShape);
    if (!fits)
        return opw_refuse(ACLNN_ERR_PARAM_INVALID, __func__, "expected 2 or more positive extents");
    *size = elements;
    return ACLNN_SUCCESS;
}

aclnnStatus aclnnCalculateMatmulWeightSize(const aclIntArray *tensorShape, uint64_t *size) {
    return aclnnCalculateMatmulWeightSizeV2(tensorShape, ACL_FLOAT16, size);
}
