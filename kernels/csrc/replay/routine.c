#include "routine.h"

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    return type->tp_alloc(type, 0);
}

static int initialize(PyObject *object, PyObject *args, PyObject *keywords) {
    Routine *self = (Routine *)object;
    PyObject *forms, *counters, *unused;
    if (!PyArg_ParseTuple(args, "O!nnnnO", &PyTuple_Type, &forms, &self->inputs, &self->scratch,
                          &self->packed, &self->targets, &counters))
        return -1;
    self->forms = Py_NewRef(forms), self->counters = Py_NewRef(counters);
    self->count = PyTuple_GET_SIZE(forms);
    if (!(self->extents = PyMem_New(extent, self->count))) return PyErr_NoMemory(), -1;
    for (Py_ssize_t k = 0; k < self->count; k++) {
        long long itemsize, low, high;
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(forms, k), "OO!OOLLL", &unused, &PyArrayDescr_Type,
                              &unused, &unused, &unused, &itemsize, &low, &high))
            return -1;
        self->extents[k] = (extent){itemsize, low, high};
    }
    return 0;
}

static void destroy(PyObject *object) {
    Routine *self = (Routine *)object;
    for (int route = 0; route < ROUTES; route++) {
        Py_XDECREF(self->launches[route]);
        Py_XDECREF(self->places[route]);
    }
    Py_XDECREF(self->forms);
    Py_XDECREF(self->counters);
    PyMem_Free(self->extents);
    Py_TYPE(object)->tp_free(object);
}

static PyObject *keep(PyObject *object, PyObject *args) {
    Routine *self = (Routine *)object;
    PyObject *launches, *places;
    int route;
    if (!PyArg_ParseTuple(args, "pO!S", &route, &PyTuple_Type, &launches, &places)) return NULL;
    Py_ssize_t arrays = 0;
    for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(launches); k++)
        arrays += ((Launch *)PyTuple_GET_ITEM(launches, k))->arrays;
    if ((size_t)PyBytes_GET_SIZE(places) != arrays * sizeof(place))
        return PyErr_Format(PyExc_TypeError, "the launches take %zd arrays", arrays);
    /* Another thread may be running it without the GIL, so the launches come last, and stay. */
    if (!self->launches[route]) {
        self->places[route] = Py_NewRef(places);
        self->launches[route] = Py_NewRef(launches);
    }
    Py_RETURN_NONE;
}

PyTypeObject routine_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "Routine",
    .tp_doc = "Routine(each operand's form and extent, inputs, bytes of scratch, the input that may "
              "be prepacked, how many inputs it writes to, counters)",
    .tp_basicsize = sizeof(Routine),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = create,
    .tp_init = initialize,
    .tp_dealloc = destroy,
    .tp_methods = (PyMethodDef[]){
        {"keep", keep, METH_VARARGS, "keep(whether it is the packed route, launches, places)"},
        {NULL},
    },
};
