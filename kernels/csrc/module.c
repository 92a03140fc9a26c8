/* The Python module of one instruction set: its kernels, and `Launch`, which runs one. */
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>

#include "kernel.h"
#include "pool.h"
#include "vector.h"

kernel *all_kernels;

typedef union {
    void *arrays[MAX_PLAN_BYTES / sizeof(void *)];
    char bytes[MAX_PLAN_BYTES];
} plan_memory;

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    const kernel *kernel;
    PyObject *plan, *tables;
    Py_ssize_t arrays;
    long long tasks;
    int brief;
} Launch;

static int add_arrays(PyObject *const *items, Py_ssize_t count, plan_memory *plan,
                      Py_ssize_t *filled, Py_ssize_t room) {
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = items[i];
        if (PyTuple_Check(item)) {
            if (!add_arrays(&PyTuple_GET_ITEM(item, 0), PyTuple_GET_SIZE(item), plan, filled, room))
                return 0;
        } else if (PyArray_Check(item) && *filled < room) {
            plan->arrays[(*filled)++] = PyArray_DATA((PyArrayObject *)item);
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
    if (!add_arrays(args, given, &plan, &filled, self->arrays) || filled != self->arrays)
        return PyErr_Format(PyExc_TypeError, "%s takes %zd arrays", self->kernel->name, self->arrays);
    PyThreadState *state = self->brief ? NULL : PyEval_SaveThread();
    pool_run(self->kernel->run, &plan, self->tasks);
    if (state) PyEval_RestoreThread(state);
    Py_RETURN_NONE;
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    const char *name;
    Launch fields;
    if (!PyArg_ParseTuple(args, "sSOnLp", &name, &fields.plan, &fields.tables, &fields.arrays,
                          &fields.tasks, &fields.brief))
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
    .tp_doc = "Launch(kernel, plan, tables to keep alive, arrays, tasks, whether to keep the GIL)",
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

static PyObject *plan_fields(PyObject *module, PyObject *unused) {
    PyObject *table = PyDict_New();
    for (const kernel *k = all_kernels; k && table; k = k->next) {
        PyObject *fields = PyUnicode_FromString(k->fields);
        if (!fields || PyDict_SetItemString(table, k->name, fields) < 0) Py_CLEAR(table);
        Py_XDECREF(fields);
    }
    return table;
}

#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)

PyMODINIT_FUNC JOIN(PyInit__, INSTRUCTION_SET)(void) {
    static PyMethodDef methods[] = {
        {"set_threads", set_threads, METH_VARARGS, "Size the pool, before the first launch."},
        {"plan_fields", plan_fields, METH_NOARGS, "The C text of each kernel's plan, by kernel."},
        {NULL},
    };
    static PyModuleDef definition = {
        PyModuleDef_HEAD_INIT, .m_name = "kernels", .m_size = -1, .m_methods = methods};
    import_array();
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddType(module, &launch_type) < 0 ||
                   PyModule_AddIntConstant(module, "lanes", LANES) < 0))
        Py_CLEAR(module);
    return module;
}
