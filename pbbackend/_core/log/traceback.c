#include "log/traceback.h"

#define STACK "Stack (most recent call last):\n"
#define GROUP_MARGIN "  | "

/* Splits the text at the first separator. With none, `before` is all of it. */
static bool split(pb_span *text, const char *separator, pb_span *before) {
    const uint8_t *found = memmem(text->data, text->size, separator, strlen(separator));
    pb_take(text, found ? (size_t)(found - text->data) : text->size, before);
    return found && pb_take(text, strlen(separator), &(pb_span){0});
}

static pb_span last_in_chain(pb_span text) {
    static const char *const links[] = {
        "\n\nThe above exception was the direct cause of the following exception:\n\n",
        "\n\nDuring handling of the above exception, another exception occurred:\n\n",
    };
    for (size_t i = 0; i < sizeof links / sizeof *links; i++)
        while (split(&(pb_span){text.data, text.size}, links[i], &(pb_span){0})) split(&text, links[i], &(pb_span){0});
    return text;
}

static bool is_type_name(pb_span name) {
    for (size_t i = 0; i < name.size; i++)
        if (name.data[i] <= ' ' || name.data[i] == ':') return false;
    return name.size > 0;
}

pb_traceback pb_traceback_parse(pb_span text) {
    pb_span none = {text.data, 0}, rest = text;
    pb_traceback parts = {none, none, none, none};
    if (pb_starts_with(text, pb_span_of(STACK))) return parts.stack = text, parts;
    if (split(&rest, "\n" STACK, &parts.traceback))
        parts.stack = (pb_span){rest.data - strlen(STACK), rest.size + strlen(STACK)};

    /* The exception's own line is the first that is neither a heading nor indented. */
    for (rest = last_in_chain(parts.traceback); rest.size;) {
        const uint8_t *end = rest.data + rest.size;
        pb_span line, type;
        split(&rest, "\n", &line);
        bool is_group = pb_starts_with(line, pb_span_of(GROUP_MARGIN));
        if (is_group) pb_take(&line, strlen(GROUP_MARGIN), &type);
        bool has_message = split(&line, ": ", &type);
        if (!is_type_name(type)) continue;
        parts.type = type;
        if (has_message) parts.message = is_group ? line : (pb_span){line.data, (size_t)(end - line.data)};
        break;
    }
    return parts;
}
