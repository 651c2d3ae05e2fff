/* Threads in the roles that tests need: brief, asleep for good, or forever inside the allocator. */
#include "../test.h"

#include <semaphore.h>
#include <stdatomic.h>

pthread_t start_thread(void *(*body)(void *), void *argument) {
    pthread_attr_t small_stack;
    pthread_t thread;
    pthread_attr_init(&small_stack);
    pthread_attr_setstacksize(&small_stack, 256 * KIB);
    COMPARE(pthread_create(&thread, &small_stack, body, argument), ==, 0);
    pthread_attr_destroy(&small_stack);
    return thread;
}

void *join_thread(pthread_t thread) {
    void *result;
    COMPARE(pthread_join(thread, &result), ==, 0);
    return result;
}

static void *call(void *body) {
    ((void (*)(void))body)();
    return NULL;
}

void run_in_threads(size_t count, void (*body)(void)) {
    pthread_t threads[count];
    for (size_t i = 0; i < count; i++)
        threads[i] = start_thread(call, body);
    for (size_t i = 0; i < count; i++)
        join_thread(threads[i]);
}

void run_in_thread(void (*body)(void)) {
    run_in_threads(1, body);
}

static sem_t ready;

static void *call_then_sleep(void *body) {
    call(body);
    sem_post(&ready);
    while (pause()) {
    }
    return NULL;
}

static void start_and_await(void *(*body)(void *), void *argument) {
    sem_init(&ready, 0, 0);
    start_thread(body, argument);
    while (sem_wait(&ready)) {
    }
}

void run_then_sleep(void (*body)(void)) {
    start_and_await(call_then_sleep, body);
}

static void *_Atomic busy_blocks[1024];

static void *stay_busy(void *number) {
    uint64_t seed = (uintptr_t)number << 32;
    for (size_t step = 0; step < SIZE_MAX; step++) {
        char *block = malloc(random_size(&seed, 20));
        CHECK(block);
        *block = 1;
        free(atomic_exchange(&busy_blocks[random_below(&seed, COUNT(busy_blocks))], block));
        if (step == COUNT(busy_blocks))
            sem_post(&ready);
    }
    return NULL;
}

void start_busy_threads(size_t count) {
    for (uintptr_t number = 0; number < count; number++)
        start_and_await(stay_busy, (void *)number);
}

void free_busy_threads_blocks(void) {
    FOR_EACH(slot, busy_blocks)
        free(atomic_exchange(slot, NULL));
}
