/* The loop over the operands of a batch's calls, which gives each its place on a tape.
 *
 * It raises no error for a call that is wrong or unusual. It stops before that call, and leaves it
 * to the engine's own checks. */
#include "routine.h"

#define ALIGNMENT 64
/* Holes that are older than this many others have left the cache. */
#define MOST_TRIED 64

/* Slots are numbered in this order of their kinds. There is one arena. */
enum { ARENA, GIVEN, CONSTANT, RESULT, KINDS };

/* What a handle stands for. Of a GIVEN buffer, `nbytes` is the least that it must have. */
typedef struct {
    int64_t kind, index, start, nbytes;
    /* The position of the call after which it is gone, or -1. */
    int64_t end;
    /* Of its part of the arena. */
    int64_t room;
    /* One more than the position of the last call that wrote to it, or 0. */
    int64_t written;
} value;

typedef struct {
    int64_t start, room;
} hole;

/* The lists that `link` returns. */
enum { HANDLES, NEEDS, WRITTEN, CONSTANTS, MADE, RESULTS, LAYOUTS, PACKABLE, LISTS };

typedef struct {
    PyObject *freed, *last_uses, *numbers, *lists[LISTS];
    Py_ssize_t first, stop;
    value *values;
    hole *holes;
    /* For each operand so far: its value, or -1 for scratch, and its offset in bytes. */
    place *places;
    int64_t value_count, hole_count, place_count, arena_bytes, result_bytes, scratch;
    /* What the calls so far would hold if each ran by itself, and the most that they would have. */
    int64_t held, peak;
} linker;

/* What a step of linking returns. */
enum { FAILED = -1, DECLINED, LINKED };

static PyObject *field(PyObject *call, const char *name, PyObject **interned) {
    if (!*interned && !(*interned = PyUnicode_InternFromString(name))) return NULL;
    PyObject *found = PyObject_GetAttr(call, *interned);
    if (found && !PyList_Check(found)) {
        Py_DECREF(found);
        return PyErr_Format(PyExc_TypeError, "a call's %s must be a list", name);
    }
    return found;
}

static PyObject *inputs_name, *outputs_name;

INLINE PyObject *held_by(PyObject *operand) {
    return PyTuple_Check(operand) ? PyTuple_GET_ITEM(operand, 0) : operand;
}

PyObject *last_uses(PyObject *module, PyObject *calls) {
    PyObject *uses = PyDict_New();
    for (Py_ssize_t position = 0; uses && position < PyList_Size(calls); position++) {
        PyObject *number = PyLong_FromSsize_t(position);
        PyObject *inputs = number ? field(PyList_GET_ITEM(calls, position), "inputs", &inputs_name) : NULL;
        if (!inputs) Py_CLEAR(uses);
        for (Py_ssize_t k = 0; uses && k < PyList_GET_SIZE(inputs); k++) {
            PyObject *held = held_by(PyList_GET_ITEM(inputs, k));
            if (PyLong_Check(held) && PyDict_SetItem(uses, held, number) < 0) Py_CLEAR(uses);
        }
        Py_XDECREF(inputs);
        Py_XDECREF(number);
    }
    return uses;
}

/* Appends and lets go of a new reference. */
static int append_new(PyObject *list, PyObject *item) {
    const int status = item ? PyList_Append(list, item) : -1;
    Py_XDECREF(item);
    return status;
}

/* The number of a new value, which `item` stands for in `list`. Or -1. */
static int64_t add_value(linker *l, value v, PyObject *handle, PyObject *list, PyObject *item) {
    if (list) {
        v.index = PyList_GET_SIZE(list);
        if (PyList_Append(list, item) < 0) return -1;
    }
    if (handle) {
        PyObject *number = PyLong_FromLongLong(l->value_count);
        const int status = number ? PyDict_SetItem(l->numbers, handle, number) : -1;
        Py_XDECREF(number);
        if (status < 0) return -1;
    }
    l->values[l->value_count] = v;
    return l->value_count++;
}

static int64_t end_of(const linker *l, PyObject *handle, int64_t position) {
    PyObject *last_use = PyDict_GetItemWithError(l->last_uses, handle);
    const int64_t end = last_use ? most(PyLong_AsLongLong(last_use), position) : position;
    return end < l->stop && PySet_Contains(l->freed, handle) ? end : -1;
}

static int link_input(linker *l, PyObject *operand, const extent *e, int64_t position) {
    PyObject *held = held_by(operand), *known;
    int64_t number, offset = 0;
    int overflow = 0;
    if (held != operand) offset = PyLong_AsLongLongAndOverflow(PyTuple_GET_ITEM(operand, 1), &overflow);
    if (overflow || offset < 0 || offset >> 53) return DECLINED;
    if (PyBytes_Check(held)) {
        const value constant = {CONSTANT, .nbytes = PyBytes_GET_SIZE(held), .end = -1};
        number = add_value(l, constant, NULL, l->lists[CONSTANTS], held);
    } else if ((known = PyDict_GetItemWithError(l->numbers, held))) {
        number = PyLong_AsLongLong(known);
    } else {
        number = add_value(l, (value){GIVEN, .end = end_of(l, held, position)}, held, l->lists[HANDLES], held);
    }
    if (number < 0) return FAILED;
    value *v = &l->values[number];
    offset = e->high ? offset * e->itemsize : 0;
    if (v->kind == GIVEN) v->nbytes = most(v->nbytes, offset + e->high);
    if (offset + e->low < 0 || offset + e->high > v->nbytes) return DECLINED;
    l->places[l->place_count++] = (place){number, offset};
    return LINKED;
}

/* Reuses the space that was given back last, since that is the likeliest to be in cache. */
static hole take_room(linker *l, int64_t nbytes) {
    const int64_t room = ceil_div(most(nbytes, 1), ALIGNMENT) * ALIGNMENT;
    for (int64_t k = l->hole_count - 1; k >= most(l->hole_count - MOST_TRIED, 0); k--) {
        const hole found = l->holes[k];
        if (found.room < room || found.room > 2 * room) continue;
        memmove(l->holes + k, l->holes + k + 1, (--l->hole_count - k) * sizeof(hole));
        return found;
    }
    l->arena_bytes += room;
    return (hole){l->arena_bytes - room, room};
}

static int link_output(linker *l, PyObject *handle, const Routine *routine, int64_t k, int64_t position) {
    if (PyDict_Contains(l->numbers, handle)) return DECLINED;
    value v = {RESULT, .nbytes = routine->extents[k].high, .end = end_of(l, handle, position)};
    l->peak = most(l->peak, l->held += v.nbytes);
    if (v.end >= 0) {
        const hole taken = take_room(l, v.nbytes);
        v.kind = ARENA, v.start = taken.start, v.room = taken.room;
    } else {
        PyObject *layout = PyTuple_GET_ITEM(PyTuple_GET_ITEM(routine->forms, k), FORM_LAYOUT);
        if (PyList_Append(l->lists[LAYOUTS], layout) < 0) return FAILED;
        l->result_bytes += v.nbytes;
    }
    const int64_t number = add_value(l, v, handle, v.kind == RESULT ? l->lists[RESULTS] : NULL, handle);
    if (number < 0 || PyList_Append(l->lists[MADE], handle) < 0) return FAILED;
    l->places[l->place_count++] = (place){number, 0};
    return LINKED;
}

static int link_call(linker *l, PyObject *inputs, PyObject *outputs, const Routine *routine, int64_t position) {
    if (PyList_GET_SIZE(inputs) != routine->inputs || PyList_GET_SIZE(outputs) != routine->count - routine->inputs)
        return DECLINED;
    const place *operands = l->places + l->place_count;
    for (int64_t k = 0; k < routine->count; k++) {
        const int status = k < routine->inputs
                               ? link_input(l, PyList_GET_ITEM(inputs, k), &routine->extents[k], position)
                               : link_output(l, PyList_GET_ITEM(outputs, k - routine->inputs), routine, k, position);
        if (status != LINKED) return status;
    }
    for (int64_t k = 0; k < 2 * routine->targets; k++) {
        value *v = &l->values[operands[k].base];
        /* A source in a target's buffer would have to be copied first. */
        if (k < routine->targets ? v->kind == CONSTANT : v->written == position + 1) return DECLINED;
        if (k < routine->targets) v->written = position + 1;
    }
    for (int64_t k = 0; k < routine->count; k++) {
        value *v = &l->values[operands[k].base];
        if (v->end != position) continue;
        if (v->kind == ARENA) l->holes[l->hole_count++] = (hole){v->start, v->room};
        l->held -= v->nbytes, v->end = -1;
    }
    l->places[l->place_count++] = (place){-1, 0};
    l->scratch = most(l->scratch, routine->scratch);
    return LINKED;
}

/* Lists what is known only once every call has been seen, and turns values into slots. */
static PyObject *finish(linker *l, PyObject *routines) {
    for (const value *v = l->values; v < l->values + l->value_count; v++) {
        if (v->kind != GIVEN) continue;
        if (append_new(l->lists[NEEDS], PyLong_FromLongLong(v->nbytes)) < 0) return NULL;
        if (v->written && append_new(l->lists[WRITTEN], PyLong_FromLongLong(v->index)) < 0) return NULL;
    }
    const place *operands = l->places;
    for (Py_ssize_t position = l->first; position < l->stop; position++) {
        const Routine *routine = (Routine *)PyList_GET_ITEM(routines, position);
        if (routine->packed >= 0) {
            const place weight = operands[routine->packed];
            const value *v = &l->values[weight.base];
            const long long offset = weight.offset / routine->extents[routine->packed].itemsize;
            if (v->kind == GIVEN && !v->written &&
                append_new(l->lists[PACKABLE], Py_BuildValue("nLL", position - l->first, (long long)v->index, offset)) < 0)
                return NULL;
        }
        operands += routine->count + 1;
    }
    int64_t first_slots[KINDS] = {[ARENA] = 0, [GIVEN] = 1};
    first_slots[CONSTANT] = first_slots[GIVEN] + PyList_GET_SIZE(l->lists[HANDLES]);
    first_slots[RESULT] = first_slots[CONSTANT] + PyList_GET_SIZE(l->lists[CONSTANTS]);
    for (place *at = l->places; at < l->places + l->place_count; at++) {
        const value *v = at->base < 0 ? &(value){ARENA, .start = l->arena_bytes} : &l->values[at->base];
        *at = (place){first_slots[v->kind] + v->index, v->start + at->offset};
    }
    PyObject **lists = l->lists;
    return Py_BuildValue("ny#LLOOOOOOOO", l->stop, (char *)l->places, (Py_ssize_t)(l->place_count * sizeof(place)),
                         (long long)(l->arena_bytes + l->scratch), (long long)(l->peak - l->result_bytes),
                         lists[HANDLES], lists[NEEDS], lists[WRITTEN], lists[CONSTANTS], lists[MADE],
                         lists[RESULTS], lists[LAYOUTS], lists[PACKABLE]);
}

static PyObject *link_all(linker *l, PyObject *calls, PyObject *routines, int64_t most_bytes) {
    for (Py_ssize_t position = l->first; position < l->stop; position++) {
        PyObject *call = PyList_GET_ITEM(calls, position);
        PyObject *inputs = field(call, "inputs", &inputs_name);
        PyObject *outputs = inputs ? field(call, "outputs", &outputs_name) : NULL;
        const Routine *routine = (Routine *)PyList_GET_ITEM(routines, position);
        const int status = outputs ? link_call(l, inputs, outputs, routine, position) : FAILED;
        Py_XDECREF(inputs);
        Py_XDECREF(outputs);
        if (status == FAILED) return NULL;
        if (status == DECLINED || l->arena_bytes + l->result_bytes > most_bytes) return PyLong_FromSsize_t(position);
    }
    return finish(l, routines);
}

PyObject *link_calls(PyObject *module, PyObject *args) {
    PyObject *calls, *routines, *linked = NULL;
    long long most_bytes;
    linker l = {NULL};
    if (!PyArg_ParseTuple(args, "O!O!nnO!O!L", &PyList_Type, &calls, &PyList_Type, &routines, &l.first, &l.stop,
                          &PySet_Type, &l.freed, &PyDict_Type, &l.last_uses, &most_bytes))
        return NULL;
    size_t operands = 0;
    for (Py_ssize_t position = l.first; position < l.stop; position++) {
        PyObject *routine = PyList_GetItem(calls, position) ? PyList_GetItem(routines, position) : NULL;
        if (!routine || !PyObject_TypeCheck(routine, &routine_type))
            return PyErr_Format(PyExc_TypeError, "call %zd has no routine", position);
        operands += ((Routine *)routine)->count + 1;
    }
    l.values = PyMem_New(value, operands), l.holes = PyMem_New(hole, operands), l.places = PyMem_New(place, operands);
    int has_memory = l.values && l.holes && l.places && (l.numbers = PyDict_New());
    for (int k = 0; k < LISTS; k++) has_memory = has_memory && (l.lists[k] = PyList_New(0));
    linked = has_memory ? link_all(&l, calls, routines, most_bytes) : PyErr_NoMemory();
    for (int k = 0; k < LISTS; k++) Py_XDECREF(l.lists[k]);
    Py_XDECREF(l.numbers);
    PyMem_Free(l.values), PyMem_Free(l.holes), PyMem_Free(l.places);
    return linked;
}
