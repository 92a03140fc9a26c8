/* The Python module of one instruction set: its kernels, and `Launch`, which runs one. */
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <numpy/arrayobject.h>
#define NO_IMPORT_UFUNC
#include <numpy/ufuncobject.h>

#include "kernel.h"
#include "pool.h"
#include "term.h"

kernel *all_kernels;
term *all_terms;
constants *all_constants;
/* `current_flag` and `CancelledError` of cancellation.py. */
static PyObject *current_flag, *cancelled_error;

typedef union {
    void *arrays[MAX_PLAN_BYTES / sizeof(void *)];
    char bytes[MAX_PLAN_BYTES];
} plan_memory;

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    const kernel *kernel;
    PyObject *plan, *tables;
    /* Arrays after the `leading` ones go to the plan's formula, which starts at word `rest_at`. */
    Py_ssize_t arrays, leading, rest_at;
    long long tasks;
    int brief;
} Launch;

static int add_arrays(const Launch *self, PyObject *const *items, Py_ssize_t count,
                      plan_memory *plan, Py_ssize_t *filled) {
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = items[i];
        if (PyTuple_Check(item)) {
            if (!add_arrays(self, &PyTuple_GET_ITEM(item, 0), PyTuple_GET_SIZE(item), plan, filled))
                return 0;
        } else if (PyArray_Check(item) && *filled < self->arrays) {
            Py_ssize_t k = (*filled)++, word = k < self->leading ? k : self->rest_at + k - self->leading;
            plan->arrays[word] = PyArray_DATA((PyArrayObject *)item);
        } else {
            return 0;
        }
    }
    return 1;
}

/* Arrays fill the plan's leading pointers in the order given, whether by position or by keyword. */
static PyObject *call(PyObject *object, PyObject *const *args, size_t flags, PyObject *keywords) {
    Launch *self = (Launch *)object;
    Py_ssize_t given = PyVectorcall_NARGS(flags) + (keywords ? PyTuple_GET_SIZE(keywords) : 0);
    Py_ssize_t filled = 0;
    plan_memory plan;
    memcpy(plan.bytes, PyBytes_AS_STRING(self->plan), self->kernel->plan_bytes);
    if (!add_arrays(self, args, given, &plan, &filled) || filled != self->arrays)
        return PyErr_Format(PyExc_TypeError, "%s takes %zd arrays", self->kernel->name, self->arrays);
    PyObject *flag;
    if (PyContextVar_Get(current_flag, NULL, &flag) < 0) return NULL;
    pool_watch(PyByteArray_Check(flag) ? PyByteArray_AS_STRING(flag) : NULL);
    PyThreadState *state = self->brief ? NULL : PyEval_SaveThread();
    pool_run(self->kernel->run, &plan, self->tasks);
    if (state) PyEval_RestoreThread(state);
    int cancelled = pool_cancelled();
    Py_DECREF(flag);
    if (!cancelled) Py_RETURN_NONE;
    PyErr_SetNone(cancelled_error);
    return NULL;
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    const char *name;
    Launch fields;
    if (!PyArg_ParseTuple(args, "sSOnnnLp", &name, &fields.plan, &fields.tables, &fields.arrays,
                          &fields.leading, &fields.rest_at, &fields.tasks, &fields.brief))
        return NULL;
    const kernel *found = all_kernels;
    while (found && strcmp(found->name, name)) found = found->next;
    if (!found || (size_t)PyBytes_GET_SIZE(fields.plan) != found->plan_bytes)
        return PyErr_Format(PyExc_TypeError, "the plan does not fit a kernel named %s", name);
    Launch *self = (Launch *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->call = call;
    self->kernel = found;
    self->plan = Py_NewRef(fields.plan);
    self->tables = Py_NewRef(fields.tables);
    self->arrays = fields.arrays;
    self->leading = fields.leading;
    self->rest_at = fields.rest_at;
    self->tasks = fields.tasks;
    self->brief = fields.brief;
    return (PyObject *)self;
}

static void destroy(PyObject *object) {
    Py_DECREF(((Launch *)object)->plan);
    Py_DECREF(((Launch *)object)->tables);
    Py_TYPE(object)->tp_free(object);
}

static PyTypeObject launch_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "Launch",
    .tp_doc = "Launch(kernel, plan, tables to keep alive, arrays, leading ones, the word at which "
              "the rest go, tasks, whether to keep the GIL)",
    .tp_basicsize = sizeof(Launch),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Launch, call),
    .tp_call = PyVectorcall_Call,
    .tp_new = create,
    .tp_dealloc = destroy,
};

static PyObject *set_threads(PyObject *module, PyObject *args) {
    int threads;
    if (!PyArg_ParseTuple(args, "i", &threads)) return NULL;
    pool_configure(threads);
    Py_RETURN_NONE;
}

static PyObject *abandon(PyObject *module, PyObject *args) {
    PyObject *flag;
    if (!PyArg_ParseTuple(args, "Y", &flag)) return NULL;
    pool_abandon(PyByteArray_AS_STRING(flag));
    Py_RETURN_NONE;
}

static PyObject *ufunc_loop(PyObject *module, PyObject *args) {
    PyUFuncObject *ufunc;
    int number;
    if (!PyArg_ParseTuple(args, "Oi", &ufunc, &number)) return NULL;
    void *data = ufunc->data ? ufunc->data[number] : NULL;
    return Py_BuildValue("nn", (Py_ssize_t)ufunc->functions[number], (Py_ssize_t)data);
}

static PyObject *plan_fields(PyObject *module, PyObject *unused) {
    PyObject *table = PyDict_New();
    for (const kernel *k = all_kernels; k && table; k = k->next) {
        PyObject *fields = PyUnicode_FromString(k->fields);
        if (!fields || PyDict_SetItemString(table, k->name, fields) < 0) Py_CLEAR(table);
        Py_XDECREF(fields);
    }
    return table;
}

static PyObject *term_addresses(PyObject *module, PyObject *unused) {
    PyObject *table = PyDict_New();
    for (const term *t = all_terms; t && table; t = t->next) {
        PyObject *address = PyLong_FromVoidPtr((void *)t->run);
        if (!address || PyDict_SetItemString(table, t->name, address) < 0) Py_CLEAR(table);
        Py_XDECREF(address);
    }
    return table;
}

static PyObject *exported(PyObject *module, PyObject *args) {
    const char *group;
    if (!PyArg_ParseTuple(args, "s", &group)) return NULL;
    for (const constants *c = all_constants; c; c = c->next)
        if (!strcmp(c->group, group))
            return Py_BuildValue("sy#", c->names, (const char *)c->values, (Py_ssize_t)(8 * c->count));
    return PyErr_Format(PyExc_KeyError, "no constants are exported as %s", group);
}

#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)

PyMODINIT_FUNC JOIN(PyInit__, INSTRUCTION_SET)(void) {
    static PyMethodDef methods[] = {
        {"set_threads", set_threads, METH_VARARGS, "Size the pool, before the first launch."},
        {"abandon", abandon, METH_VARARGS, "Leave the pool to the kernel that watches a flag."},
        {"plan_fields", plan_fields, METH_NOARGS, "The C text of each kernel's plan, by kernel."},
        {"term_addresses", term_addresses, METH_NOARGS, "The function of each term, by name."},
        {"exported", exported, METH_VARARGS, "The names of a group's constants, and their int64s."},
        {"ufunc_loop", ufunc_loop, METH_VARARGS, "The function and data of a ufunc's nth loop."},
        {NULL},
    };
    static PyModuleDef definition = {
        PyModuleDef_HEAD_INIT, .m_name = "kernels", .m_size = -1, .m_methods = methods};
    import_array();
    PyObject *cancellation = PyImport_ImportModule("opwire_kernels.cancellation");
    if (!cancellation) return NULL;
    current_flag = PyObject_GetAttrString(cancellation, "current_flag");
    cancelled_error = current_flag ? PyObject_GetAttrString(cancellation, "CancelledError") : NULL;
    Py_DECREF(cancellation);
    if (!cancelled_error) return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddType(module, &launch_type) < 0) Py_CLEAR(module);
    return module;
}
