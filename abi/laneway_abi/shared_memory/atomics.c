/* Rings and signals need these ordered loads and stores, which Python alone cannot give. */
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))

typedef struct {
    _Atomic uint64_t generation; /* 0 while empty or being written */
    _Atomic uint64_t bytes;
    _Alignas(64) unsigned char data[];
} slot;

EXPORT uint64_t lw_load(const _Atomic uint64_t *word) { return atomic_load(word); }
EXPORT bool lw_is_set(const _Atomic uint64_t *word) { return word && atomic_load(word); }
EXPORT void lw_store(_Atomic uint64_t *word, uint64_t value) { atomic_store(word, value); }

/* Fill a slot. Its generation is 0 meanwhile, so a reader never accepts half of a write. */
EXPORT void lw_slot_write(slot *s, uint64_t generation, const void *data, size_t bytes) {
    atomic_store_explicit(&s->generation, 0, memory_order_relaxed);
    atomic_thread_fence(memory_order_release);
    atomic_store_explicit(&s->bytes, bytes, memory_order_relaxed);
    memcpy(s->data, data, bytes);
    atomic_store_explicit(&s->generation, generation, memory_order_release);
}

/* Copy `*bytes` bytes out of a slot, set `*bytes` to the stored length, and return the slot's
 * generation. The copy is good only if that generation is the expected one. */
EXPORT uint64_t lw_slot_read(const slot *s, uint64_t expected, void *data, size_t *bytes) {
    const uint64_t before = atomic_load_explicit(&s->generation, memory_order_acquire);
    if (before != expected)
        return before;
    memcpy(data, s->data, *bytes);
    *bytes = atomic_load_explicit(&s->bytes, memory_order_relaxed);
    atomic_thread_fence(memory_order_acquire);
    return atomic_load_explicit(&s->generation, memory_order_relaxed);
}
