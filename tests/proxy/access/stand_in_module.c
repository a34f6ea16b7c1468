/* Commands that declare their keys as those of the well-known modules do, and work on strings. */

static int (*reply_number)(void *, long long);
static int (*reply_array)(void *, long);
static int (*reply_status)(void *, const char *);
static int (*reply_with)(void *, void *);
static void *(*call)(void *, const char *, const char *, ...);
static void (*manage_memory)(void *);
static void *(*string_of)(void *);

static int size(void *context, void **args, int count) { return reply_number(context, count); }

static int count_keys(void *context, void **args, int count) {
    manage_memory(context);
    return reply_with(context, call(context, "DBSIZE", ""));
}

static int get_each(void *context, void **args, int count) {
    manage_memory(context);
    reply_array(context, count - 2);
    for (int key = 1; key < count - 1; key++) reply_with(context, call(context, "GET", "s", args[key]));
    return 0;
}

static int set_each(void *context, void **args, int count) {
    manage_memory(context);
    for (int key = 1; key + 2 < count; key += 3) call(context, "SET", "ss", args[key], args[key + 2]);
    return reply_status(context, "OK");
}

static int add_each(void *context, void **args, int count) {
    manage_memory(context);
    reply_array(context, (count - 1) / 3);
    for (int key = 1; key + 2 < count; key += 3)
        reply_with(context, call(context, "INCRBY", "ss", args[key], args[key + 2]));
    return 0;
}

static int merge(void *context, void **args, int count) {
    manage_memory(context);
    for (int key = 3; key < count; key++) {
        void *value = string_of(call(context, "GET", "s", args[key]));
        if (value) call(context, "APPEND", "ss", args[1], value);
    }
    return reply_status(context, "OK");
}

int RedisModule_OnLoad(void *context) {
    int (*find)(const char *, void *) = *(void **)context;
    void (*name)(void *, const char *, int, int);
    int (*create)(void *, const char *, void *, const char *, int, int, int);
    find("RedisModule_SetModuleAttribs", &name);
    find("RedisModule_CreateCommand", &create);
    find("RedisModule_ReplyWithLongLong", &reply_number);
    find("RedisModule_ReplyWithArray", &reply_array);
    find("RedisModule_ReplyWithSimpleString", &reply_status);
    find("RedisModule_ReplyWithCallReply", &reply_with);
    find("RedisModule_Call", &call);
    find("RedisModule_AutoMemory", &manage_memory);
    find("RedisModule_CreateStringFromCallReply", &string_of);
    name(context, "mine", 1, 1);
    return create(context, "mine.size", size, "readonly", 2, 2, 1)
        || create(context, "mine.arguments", size, "fast", 0, 0, 0)
        || create(context, "mine.count", count_keys, "readonly", 0, 0, 0)
        || create(context, "json.mget", get_each, "readonly", 1, 1, 1)
        || create(context, "json.mset", set_each, "write", 1, -1, 3)
        || create(context, "ts.madd", add_each, "write", 1, -1, 3)
        || create(context, "cms.merge", merge, "write", 1, 1, 1)
        || create(context, "ts.mrange", count_keys, "readonly", 0, 0, 0)
        || create(context, "ft.search", count_keys, "readonly", 1, 1, 1);
}
