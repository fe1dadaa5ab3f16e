// nanoflann's k-d trees on real images, whose answers are compared with a plain search.

#include <nanoflann.hpp>

#include "images.h"
#include "judge.h"

using Images = Cloud<std::vector<Point>>;
using Metric = nanoflann::L2_Adaptor<float, Images>;

static const std::vector<Point> images = read_images("t10k");

struct State {
    Images first{{images.begin(), images.begin() + 5000}}, growing;
    nanoflann::KDTreeSingleIndexAdaptor<Metric, Images, 16> built_once{16, first};
    nanoflann::KDTreeSingleIndexDynamicAdaptor<Metric, Images, 16> extended{16, growing};
};

static void *create() { return new State; }

static void extend(void *pointer)
{
    State &state = *static_cast<State *>(pointer);
    auto &points = state.growing.points;
    size_t before = points.size();
    points.insert(points.end(), &images[before], &images[before + 2500]);
    state.extended.addPoints(before, points.size() - 1);
}

template <class Tree> static void search(const char *name, const Tree &tree, const Images &cloud)
{
    for (size_t query = 9900; query < 9940 && !cloud.points.empty(); query++) {
        size_t index;
        float distance;
        nanoflann::KNNResultSet<float> nearest(1);
        nearest.init(&index, &distance);
        tree.findNeighbors(nearest, images[query].data(), {});
        for (const Point &point : cloud.points)
            REQUIRE(squared_distance(point, images[query]) >= distance);
        REQUIRE(squared_distance(cloud.points[index], images[query]) == distance);
        mix(index);
    }
    show(name);
}

static void describe(void *pointer)
{
    const State &state = *static_cast<State *>(pointer);
    search("built once", state.built_once, state.first);
    search("extended", state.extended, state.growing);
}
