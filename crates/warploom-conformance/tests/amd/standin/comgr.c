// A stand-in for libamd_comgr, of major version MAJOR. Its "code object" is the LLVM IR text that it was given,
// provided that the actions come in order and by that version's numbers.

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2 };
enum { BITCODE = 6, RELOCATABLE = 7, EXECUTABLE = 8 };
enum { GENERATE = MAJOR == 2 ? 6 : 4, LINK = MAJOR == 2 ? 9 : 7 };

// A piece of data, a set of at most one, or an action's settings, whose text is the target's name.
typedef struct {
    int kind;
    char *text;
} Object;

static int create(int kind, Object **object) {
    *object = calloc(1, sizeof(Object));
    (*object)->kind = kind;
    return SUCCESS;
}

static int destroy(Object *object) {
    free(object->text);
    free(object);
    return SUCCESS;
}

static int copy(Object *to, int kind, const Object *from) {
    *to = (Object){kind, strdup(from->text)};
    return SUCCESS;
}

void amd_comgr_get_version(size_t *major, size_t *minor) { *major = MAJOR, *minor = 0; }
int amd_comgr_create_data(int kind, Object **data) { return create(kind, data); }
int amd_comgr_create_data_set(Object **set) { return create(0, set); }
int amd_comgr_create_action_info(Object **info) { return create(0, info); }
int amd_comgr_release_data(Object *data) { return destroy(data); }
int amd_comgr_destroy_data_set(Object *set) { return destroy(set); }
int amd_comgr_destroy_action_info(Object *info) { return destroy(info); }
int amd_comgr_data_set_add(Object *set, Object *data) { return copy(set, data->kind, data); }
int amd_comgr_set_data_name(Object *data, const char *name) { return SUCCESS; }
int amd_comgr_action_info_set_option_list(Object *info, const char **options, size_t count) { return SUCCESS; }
int amd_comgr_action_info_set_logging(Object *info, bool logging) { return SUCCESS; }

int amd_comgr_set_data(Object *data, size_t size, const char *bytes) {
    data->text = strndup(bytes, size);
    return SUCCESS;
}

int amd_comgr_get_data(Object *data, size_t *size, char *bytes) {
    if (bytes) memcpy(bytes, data->text, *size);
    else *size = strlen(data->text) + 1;
    return SUCCESS;
}

int amd_comgr_action_data_get_data(Object *set, int kind, size_t index, Object **data) {
    if (set->kind != kind || index != 0) return INVALID_ARGUMENT;
    create(kind, data);
    return copy(*data, kind, set);
}

int amd_comgr_action_info_set_isa_name(Object *info, const char *name) {
    if (strstr(name, "amdgcn-amd-amdhsa--gfx") != name) return INVALID_ARGUMENT;
    info->text = strdup(name);
    return SUCCESS;
}

int amd_comgr_do_action(int action, Object *info, Object *input, Object *output) {
    if (info->text && action == GENERATE && input->kind == BITCODE) return copy(output, RELOCATABLE, input);
    if (info->text && action == LINK && input->kind == RELOCATABLE) return copy(output, EXECUTABLE, input);
    return INVALID_ARGUMENT;
}
