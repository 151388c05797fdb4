#include "log/py_clues.h"

bool pb_has_no_clue(PyObject *clues, pb_span text) {
    uint8_t lowered[PB_CLEARED_BYTES];
    if (text.size > sizeof lowered || !PyTuple_Check(clues)) return false;
    for (size_t i = 0; i < text.size; i++)
        lowered[i] = (uint8_t)(text.data[i] + ((uint8_t)(text.data[i] - 'A') < 26 ? 'a' - 'A' : 0));
    for (Py_ssize_t i = 0; text.size && i < PyTuple_GET_SIZE(clues); i++) {
        if (!PyBytes_Check(PyTuple_GET_ITEM(clues, i))) return false;
        pb_span clue = pb_bytes_span(PyTuple_GET_ITEM(clues, i));
        if (!clue.size) return false;
        const uint8_t *end = lowered + text.size;
        for (const uint8_t *at = lowered; (at = memchr(at, clue.data[0], (size_t)(end - at))); at++)
            if ((size_t)(end - at) >= clue.size && memcmp(at, clue.data, clue.size) == 0) return false;
    }
    return true;
}
