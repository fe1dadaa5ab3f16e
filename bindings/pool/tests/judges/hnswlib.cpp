// An index of hnswlib, which several threads build. They enter no pool themselves.

#include <hnswlib/hnswlib.h>

#include <thread>

#include "images.h"
#include "judge.h"

static const std::vector<Point> images = read_images("t10k");

struct State {
    hnswlib::L2Space space{16};
    hnswlib::HierarchicalNSW<float> index{&space, 1};
};

static void *create() { return new State; }

static void extend(void *pointer)
{
    auto &index = static_cast<State *>(pointer)->index;
    size_t before = index.cur_element_count, after = before + 600;
    index.resizeIndex(after);
    std::vector<std::thread> threads;
    for (size_t first = before; first < before + 4; first++)
        threads.emplace_back([&, first] {
            for (size_t image = first; image < after; image += 4)
                index.addPoint(images[image].data(), image);
        });
    for (std::thread &thread : threads)
        thread.join();
}

// The graph depends on the threads' luck, and the search is approximate.
static void describe(void *pointer)
{
    auto &index = static_cast<State *>(pointer)->index;
    size_t count = index.cur_element_count, found = 0;
    for (size_t image = 0; image < count; image++)
        found += index.searchKnn(images[image].data(), 1).top().first == 0;
    REQUIRE(found >= count * 0.98);
    mix(count);
    show("hnswlib");
}
