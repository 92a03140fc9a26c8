/* The Python module of one instruction set: its kernels, and `Launch`, which runs one. */
#include "binding.h"
#define NO_IMPORT_UFUNC
#include <numpy/ufuncobject.h>

#include "op.h"

kernel *all_kernels;
op *all_ops;
constants *all_constants;
/* `current_flag` and `CancelledError` of cancellation.py. */
static PyObject *current_flag, *cancelled_error;

PyObject *watch_current_flag(void) {
    PyObject *flag;
    if (PyContextVar_Get(current_flag, NULL, &flag) < 0) return NULL;
    pool_watch(PyByteArray_Check(flag) ? PyByteArray_AS_STRING(flag) : NULL);
    return flag;
}

int raise_if_cancelled(PyObject *flag) {
    int cancelled = pool_cancelled();
    Py_DECREF(flag);
    if (cancelled) PyErr_SetNone(cancelled_error);
    return cancelled;
}

/* Returns the first item that it has no use for, if there is one. */
static PyObject *add_arrays(const Launch *self, PyObject *const *items, Py_ssize_t count,
                            plan_memory *plan, Py_ssize_t *filled) {
    PyObject *other = NULL;
    for (Py_ssize_t i = 0; i < count && !other; i++) {
        PyObject *item = items[i];
        if (PyTuple_Check(item))
            other = add_arrays(self, &PyTuple_GET_ITEM(item, 0), PyTuple_GET_SIZE(item), plan, filled);
        else if (PyArray_Check(item) && *filled < self->arrays)
            set_array(self, plan, (*filled)++, PyArray_DATA((PyArrayObject *)item));
        else
            other = item;
    }
    return other;
}

/* A `Placeholder` of recording.py notes the launch in place of running it. */
static PyObject *record(PyObject *placeholder, PyObject *launch, PyObject *const *args, Py_ssize_t given) {
    PyObject *arrays = PyTuple_New(given);
    for (Py_ssize_t i = 0; arrays && i < given; i++) PyTuple_SET_ITEM(arrays, i, Py_NewRef(args[i]));
    return arrays ? PyObject_CallMethod(placeholder, "record", "ON", launch, arrays) : NULL;
}

/* Arrays fill the plan's leading pointers in the order given, whether by position or by keyword.
 * Returns True if the kernel called `pool_fail`, and else None. */
static PyObject *call(PyObject *object, PyObject *const *args, size_t flags, PyObject *keywords) {
    Launch *self = (Launch *)object;
    Py_ssize_t given = PyVectorcall_NARGS(flags) + (keywords ? PyTuple_GET_SIZE(keywords) : 0);
    Py_ssize_t filled = 0;
    plan_memory plan;
    copy_plan(self, &plan);
    PyObject *other = add_arrays(self, args, given, &plan, &filled);
    if (other && PyObject_HasAttrString(other, "record")) return record(other, object, args, given);
    if (other || filled != self->arrays)
        return PyErr_Format(PyExc_TypeError, "%s takes %zd arrays", self->kernel->name, self->arrays);
    PyObject *flag = watch_current_flag();
    if (!flag) return NULL;
    PyThreadState *state = self->brief ? NULL : PyEval_SaveThread();
    int failed = pool_run(self->kernel->run, &plan, self->tasks);
    if (state) PyEval_RestoreThread(state);
    return raise_if_cancelled(flag) ? NULL : Py_NewRef(failed ? Py_True : Py_None);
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

PyTypeObject launch_type = {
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

static PyObject *op_addresses(PyObject *module, PyObject *unused) {
    PyObject *table = PyDict_New();
    for (const op *t = all_ops; t && table; t = t->next) {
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
        {"op_addresses", op_addresses, METH_NOARGS, "The function of each op, by name."},
        {"exported", exported, METH_VARARGS, "The names of a group's constants, and their int64s."},
        {"ufunc_loop", ufunc_loop, METH_VARARGS, "The function and data of a ufunc's nth loop."},
        {"last_uses", last_uses, METH_O, "The position of the last call that reads each handle."},
        {"link", link_calls, METH_VARARGS, "Give a place to each operand of a range of calls."},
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
    PyTypeObject *types[] = {&launch_type, &routine_type, &tape_type};
    for (size_t k = 0; module && k < sizeof types / sizeof *types; k++)
        if (PyModule_AddType(module, types[k]) < 0) Py_CLEAR(module);
    return module;
}
