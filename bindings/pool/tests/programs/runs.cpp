#include <farlane/pool.h>

#include <cstdio>
#include <map>

int main()
{
    farlane_pool *pool = farlane_pool_open("index.pool", FARLANE_POOL_CREATE);
    if (!pool)
        return farlane_pool_error_code();
    void **root = farlane_pool_root(pool, "runs", 1);
    farlane_pool_enter(pool);
    if (!*root)
        *root = new std::map<int, int>;
    printf("%d\n", ++(*static_cast<std::map<int, int> *>(*root))[0]);
    farlane_pool_leave(pool);
    return farlane_pool_commit(pool);
}
