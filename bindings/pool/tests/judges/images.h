// Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), from Debian's dataset-fashion-mnist.

#include <array>
#include <cstdio>
#include <cstdlib>
#include <vector>

// An image of 28 by 28 pixels, as the means of its 16 blocks.
using Point = std::array<float, 16>;

// `part` is "train", which has 60,000, or "t10k".
static inline std::vector<Point> read_images(const char *part)
{
    char command[128];
    snprintf(command, sizeof command, "zcat /usr/share/datasets/fashion-mnist/%s-images-idx3-ubyte.gz", part);
    FILE *file = popen(command, "r");
    unsigned char pixels[28 * 28];
    std::vector<Point> points;
    if (!file || fread(pixels, 16, 1, file) != 1)
        abort();
    while (fread(pixels, sizeof pixels, 1, file) == 1) {
        Point &point = points.emplace_back();
        for (int pixel = 0; pixel < 28 * 28; pixel++)
            point[pixel / 28 / 7 * 4 + pixel % 28 / 7] += pixels[pixel];
        for (float &sum : point)
            sum = int(sum / 49);
    }
    if (pclose(file) != 0)
        abort();
    return points;
}

static inline float squared_distance(const Point &a, const Point &b)
{
    float sum = 0;
    for (size_t axis = 0; axis < a.size(); axis++)
        sum += (a[axis] - b[axis]) * (a[axis] - b[axis]);
    return sum;
}

// How nanoflann reads them.
template <class Points> struct Cloud {
    Points points;
    size_t kdtree_get_point_count() const { return points.size(); }
    float kdtree_get_pt(size_t index, size_t axis) const { return points[index][axis]; }
    template <class Box> bool kdtree_get_bbox(Box &) const { return false; }
};
