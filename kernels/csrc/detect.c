/* `supported`: the instruction sets that this CPU runs, from the plainest to the best.
 * `multiplies_pairs`: whether it has AVX-512's bfloat16 dot product.
 * `multiplies_quads`: whether it has that of bytes. */
#include <Python.h>

static const char *supported(void) {
#if defined(__aarch64__)
    return "neon";
#elif defined(__x86_64__)
    __builtin_cpu_init();
    /* Every CPU with these two also has F16C, which older compilers cannot ask about. */
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return "baseline";
    if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512dq") ||
        !__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512vl"))
        return "baseline avx2";
    return "baseline avx2 avx512";
#else
    return "baseline";
#endif
}

static int multiplies_pairs(void) {
#if defined(__x86_64__)
    return __builtin_cpu_supports("avx512bf16") != 0;
#else
    return 0;
#endif
}

static int multiplies_quads(void) {
#if defined(__x86_64__)
    return __builtin_cpu_supports("avx512vnni") != 0;
#else
    return 0;
#endif
}

PyMODINIT_FUNC PyInit__detect(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_detect", .m_size = -1};
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddStringConstant(module, "supported", supported()) < 0 ||
                   PyModule_AddIntConstant(module, "multiplies_pairs", multiplies_pairs()) < 0 ||
                   PyModule_AddIntConstant(module, "multiplies_quads", multiplies_quads()) < 0))
        Py_CLEAR(module);
    return module;
}
