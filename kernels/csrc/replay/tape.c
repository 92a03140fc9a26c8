/* A list of routines with a place for each of their operands, which runs without the GIL. */
#include "routine.h"

/* Releasing the GIL is worth it for this many brief launches. */
#define FEW_LAUNCHES 64
#define MOST_JOINED 4

typedef struct {
    const Routine *routine;
    const place *operands;
    /* Its prepacked input, if it has one now. */
    char *packed;
    /* Whether it may run at the same time as the ops since the last one that may not. */
    int joins;
} op;

/* It holds addresses, and keeps no block alive. */
typedef struct {
    PyObject_HEAD
    PyObject *routines, *places;
    Py_ssize_t count, slots;
    op *ops;
    char **bases;
} Tape;

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *routines, *places;
    const char *joins = NULL;
    Py_ssize_t slots, total = 0, flags = 0;
    if (!PyArg_ParseTuple(args, "O!Sn|y#", &PyTuple_Type, &routines, &places, &slots, &joins, &flags))
        return NULL;
    Tape *self = (Tape *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->routines = Py_NewRef(routines), self->places = Py_NewRef(places);
    self->count = PyTuple_GET_SIZE(routines), self->slots = slots;
    self->ops = PyMem_New(op, self->count), self->bases = PyMem_New(char *, slots);
    if (!self->ops || !self->bases) return Py_DECREF(self), PyErr_NoMemory();
    for (Py_ssize_t k = 0; k < self->count; k++) {
        const Routine *routine = (Routine *)PyTuple_GET_ITEM(routines, k);
        self->ops[k] = (op){routine, (const place *)PyBytes_AS_STRING(places) + total, .joins = k < flags && joins[k]};
        total += routine->count + 1;
    }
    if ((size_t)PyBytes_GET_SIZE(places) == total * sizeof(place)) return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_Format(PyExc_TypeError, "the routines have %zd operands", total);
}

static void destroy(PyObject *object) {
    Tape *self = (Tape *)object;
    Py_DECREF(self->routines);
    Py_DECREF(self->places);
    PyMem_Free(self->ops);
    PyMem_Free(self->bases);
    Py_TYPE(object)->tp_free(object);
}

static char *address_of(PyObject *block) {
    if (PyArray_Check(block)) return PyArray_DATA((PyArrayObject *)block);
    return PyBytes_Check(block) ? PyBytes_AS_STRING(block) : NULL;
}

static PyObject *bind(PyObject *object, PyObject *args) {
    Tape *self = (Tape *)object;
    PyObject *blocks, *starts, *positions, *packed;
    if (!PyArg_ParseTuple(args, "O!O!O!O!", &PyList_Type, &blocks, &PyList_Type, &starts,
                          &PyList_Type, &positions, &PyList_Type, &packed))
        return NULL;
    if (PyList_GET_SIZE(blocks) != self->slots || PyList_GET_SIZE(positions) != PyList_GET_SIZE(packed))
        return PyErr_Format(PyExc_TypeError, "the blocks do not fit the tape");
    for (Py_ssize_t slot = 0; slot < self->slots; slot++) {
        if (!(self->bases[slot] = address_of(PyList_GET_ITEM(blocks, slot))))
            return PyErr_Format(PyExc_TypeError, "slot %zd has no memory", slot);
        if (slot < PyList_GET_SIZE(starts)) self->bases[slot] += PyLong_AsSsize_t(PyList_GET_ITEM(starts, slot));
    }
    for (Py_ssize_t k = 0; k < PyList_GET_SIZE(packed); k++)
        self->ops[PyLong_AsSsize_t(PyList_GET_ITEM(positions, k))].packed = address_of(PyList_GET_ITEM(packed, k));
    Py_RETURN_NONE;
}

INLINE char *operand_of(const Tape *self, const op *o, int64_t number) {
    if (o->packed && number == o->routine->packed) return o->packed;
    return self->bases[o->operands[number].base] + o->operands[number].offset;
}

typedef struct {
    PyThreadState *released;
    int launches;
} gil;

/* Launches whose tasks the threads share in one go. */
typedef struct {
    int count;
    task_function runs[MOST_JOINED];
    int64_t starts[MOST_JOINED + 1];
    plan_memory plans[MOST_JOINED];
} joint;

static void run_joint_task(const void *plan, int64_t task, int thread) {
    const joint *j = plan;
    int k = 0;
    while (task >= j->starts[k + 1]) k++;
    j->runs[k](&j->plans[k], task - j->starts[k], thread);
}

/* Runs the op, with those of the next `room` - 1 that join it and make as many launches. Returns how
 * many are done. If none is, Python has to run the op, unless it was cancelled. */
static int run_ops(const Tape *self, const op *o, int64_t room, gil *lock) {
    PyObject *launches[MOST_JOINED];
    const place *at[MOST_JOINED];
    int count = 0;
    for (; count < least(room, MOST_JOINED) && (!count || o[count].joins); count++) {
        const int route = o[count].packed ? PACKED : PLAIN;
        launches[count] = o[count].routine->launches[route];
        if (!launches[count] || PyTuple_GET_SIZE(launches[count]) != PyTuple_GET_SIZE(launches[0])) break;
        at[count] = (const place *)PyBytes_AS_STRING(o[count].routine->places[route]);
    }
    joint j;
    for (Py_ssize_t k = 0; count && k < PyTuple_GET_SIZE(launches[0]); k++) {
        j.count = j.starts[0] = 0;
        for (int member = 0; member < count; member++) {
            const Launch *launch = (Launch *)PyTuple_GET_ITEM(launches[member], k);
            plan_memory *plan = &j.plans[j.count];
            copy_plan(launch, plan);
            for (Py_ssize_t number = 0; number < launch->arrays; number++) {
                const place array = *at[member]++;
                uintptr_t base = array.base == FIXED ? 0 : (uintptr_t)operand_of(self, o + member, array.base);
                set_array(launch, plan, number, (void *)(base + array.offset));
            }
            if (!lock->released && (!launch->brief || ++lock->launches > FEW_LAUNCHES))
                lock->released = PyEval_SaveThread();
            /* A lone task has scratch only for the calling thread. */
            if (count > 1 && launch->tasks > 1) {
                j.runs[j.count] = launch->kernel->run;
                j.starts[j.count + 1] = j.starts[j.count] + launch->tasks;
                j.count++;
            } else if (pool_run(launch->kernel->run, plan, launch->tasks)) {
                return 0;
            }
        }
        if ((j.count && pool_run(run_joint_task, &j, j.starts[j.count])) || pool_cancelled()) return 0;
    }
    return count;
}

static void count_call(const Routine *routine, int64_t nanoseconds) {
    if (routine->counters == Py_None) return;
    int64_t *counters = PyArray_DATA((PyArrayObject *)routine->counters);
    __atomic_fetch_add(counters + CALLS, 1, __ATOMIC_RELAXED);
    __atomic_fetch_add(counters + NANOSECONDS, nanoseconds, __ATOMIC_RELAXED);
}

static PyObject *run(PyObject *object, PyObject *args) {
    Tape *self = (Tape *)object;
    Py_ssize_t position, stop;
    double seconds;
    if (!PyArg_ParseTuple(args, "nnd", &position, &stop, &seconds)) return NULL;
    PyObject *flag = watch_current_flag();
    if (!flag) return NULL;
    const int64_t start = pool_clock();
    gil lock = {NULL};
    int stuck = 0;
    for (int64_t began = start; position < least(stop, self->count) && began - start <= 1e9 * seconds;) {
        const int done = run_ops(self, &self->ops[position], least(stop, self->count) - position, &lock);
        if ((stuck = !done)) break;
        const int64_t ended = pool_clock();
        for (int k = 0; k < done; k++) count_call(self->ops[position++].routine, (ended - began) / done);
        began = ended;
    }
    if (lock.released) PyEval_RestoreThread(lock.released);
    return raise_if_cancelled(flag) ? NULL : Py_BuildValue("nN", position, PyBool_FromLong(stuck));
}

static PyObject *array_at(char *address, PyObject *form) {
    npy_intp shape[NPY_MAXDIMS], strides[NPY_MAXDIMS];
    const int rank = PyArray_IntpFromSequence(PyTuple_GET_ITEM(form, FORM_SHAPE), shape, NPY_MAXDIMS);
    if (rank < 0 || PyArray_IntpFromSequence(PyTuple_GET_ITEM(form, FORM_STRIDES), strides, NPY_MAXDIMS) < 0)
        return NULL;
    PyArray_Descr *dtype = (PyArray_Descr *)Py_NewRef(PyTuple_GET_ITEM(form, FORM_DTYPE));
    for (int axis = 0; axis < rank; axis++) strides[axis] *= PyDataType_ELSIZE(dtype);
    return PyArray_NewFromDescr(&PyArray_Type, dtype, rank, shape, strides, address, NPY_ARRAY_WRITEABLE, NULL);
}

static PyObject *arrays(PyObject *object, PyObject *args) {
    Tape *self = (Tape *)object;
    Py_ssize_t position;
    npy_intp packed_bytes;
    if (!PyArg_ParseTuple(args, "nn", &position, &packed_bytes)) return NULL;
    const op *o = &self->ops[position];
    const Routine *routine = o->routine;
    PyObject *list = PyList_New(routine->count + (routine->scratch > 0));
    for (Py_ssize_t k = 0; list && k < PyList_GET_SIZE(list); k++) {
        char *address = operand_of(self, o, k);
        npy_intp nbytes = k == routine->count ? routine->scratch : packed_bytes;
        PyObject *array = k == routine->count || (o->packed && k == routine->packed)
                              ? PyArray_SimpleNewFromData(1, &nbytes, NPY_UINT8, address)
                              : array_at(address, PyTuple_GET_ITEM(routine->forms, k));
        if (array) PyList_SET_ITEM(list, k, array);
        else Py_CLEAR(list);
    }
    return list ? Py_BuildValue("NN", list, PyBool_FromLong(o->packed != NULL)) : NULL;
}

PyTypeObject tape_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "Tape",
    .tp_doc = "Tape(routines, the slot and offset of each of their operands, slots[, a byte for each "
              "that joins the one before])",
    .tp_basicsize = sizeof(Tape),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = create,
    .tp_dealloc = destroy,
    .tp_methods = (PyMethodDef[]){
        {"bind", bind, METH_VARARGS,
         "bind(each slot's block, starts in the first of those, positions of ops, their packed inputs)"},
        {"run", run, METH_VARARGS,
         "run(first, stop, seconds): where it stopped, and whether Python has to run that op."},
        {"arrays", arrays, METH_VARARGS,
         "arrays(position, bytes of a packed input): the op's operands, and whether one is packed."},
        {NULL},
    },
};
