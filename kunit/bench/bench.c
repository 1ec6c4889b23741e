// SPDX-License-Identifier: GPL-2.0
/*
 * Plays a C consumer that prepares transfers and drops them, through ib_core's exports and
 * through the library's. Loading it measures one device and logs a line for each shape.
 */
#define pr_fmt(fmt) "bench: " fmt
#define RDMA_RW_RS_NO_REBIND

#include <linux/module.h>
#include <linux/timekeeping.h>
#include <rdma_rw_rs.h>
#include <trace/events/kmem.h>

#define MAX_PAGES	2560
#define ADJACENT_ORDER	8
#define MAX_SEND_SGE	5
#define MR_DEPTH	256
#define MRS		16

static char *device = "rxe0";
module_param(device, charp, 0);
MODULE_PARM_DESC(device, "The RDMA device to measure");

static unsigned int batches = 20;
module_param(batches, uint, 0);
MODULE_PARM_DESC(batches, "Report the least of this many batches");

static unsigned int batch_pages = 256;
module_param(batch_pages, uint, 0);
MODULE_PARM_DESC(batch_pages, "About how many pages one batch prepares");

struct shape {
	struct ib_qp *qp;
	struct scatterlist *sg;
	struct bio_vec *bvecs;
	unsigned int pages;
	enum dma_data_direction dir;
	struct rdma_rw_ctx ctx;
	struct ib_cqe cqe;
	unsigned int chain_length;
};

static unsigned int chain_length(const struct ib_send_wr *wr)
{
	unsigned int length = 0;

	for (; wr; wr = wr->next)
		length++;
	return length;
}

/* Direct calls, as a consumer makes them. @count is for the untimed round. */
#define DEFINE_ROUNDS(name, p)								\
static noinline int name##_sg(struct shape *s, bool count)				\
{											\
	int wrs = p##rdma_rw_ctx_init(&s->ctx, s->qp, 1, s->sg, s->pages, 0, 0, 1,	\
				      s->dir);						\
	if (wrs > 0) {									\
		struct ib_send_wr *wr = p##rdma_rw_ctx_wrs(&s->ctx, s->qp, 1, &s->cqe,	\
							   NULL);			\
		if (unlikely(count))							\
			s->chain_length = chain_length(wr);				\
		p##rdma_rw_ctx_destroy(&s->ctx, s->qp, 1, s->sg, s->pages, s->dir);	\
	}										\
	return wrs;									\
}											\
static noinline int name##_bvec(struct shape *s, bool count)				\
{											\
	struct bvec_iter iter = { .bi_size = s->pages * PAGE_SIZE };			\
	int wrs = p##rdma_rw_ctx_init_bvec(&s->ctx, s->qp, 1, s->bvecs, s->pages, iter,	\
					   0, 1, s->dir);				\
	if (wrs > 0) {									\
		struct ib_send_wr *wr = p##rdma_rw_ctx_wrs(&s->ctx, s->qp, 1, &s->cqe,	\
							   NULL);			\
		if (unlikely(count))							\
			s->chain_length = chain_length(wr);				\
		p##rdma_rw_ctx_destroy_bvec(&s->ctx, s->qp, 1, s->bvecs, s->pages,	\
					    s->dir);					\
	}										\
	return wrs;									\
}											\
static noinline int name##_pool(struct shape *s, bool count)				\
{											\
	struct ib_mr *mr = p##ib_mr_pool_get(s->qp, &s->qp->rdma_mrs);			\
											\
	if (mr)										\
		p##ib_mr_pool_put(s->qp, &s->qp->rdma_mrs, mr);				\
	return mr ? 0 : -EAGAIN;							\
}

DEFINE_ROUNDS(c, /* no prefix */)
DEFINE_ROUNDS(rust, rs_)

struct allocations {
	struct task_struct *task;
	const void *last;
	unsigned int count;
	size_t bytes;
};

static void count_kmalloc(void *data, unsigned long call_site, const void *ptr, size_t requested,
			  size_t allocated, gfp_t flags, int node)
{
	struct allocations *allocations = data;

	/* A large allocation is traced twice. */
	if (in_task() && current == allocations->task && ptr != allocations->last) {
		allocations->last = ptr;
		allocations->count++;
		allocations->bytes += allocated;
	}
}

/* Inlined, so that the timed loop has no indirect call. */
static __always_inline int measure(struct shape *s, int (*round)(struct shape *, bool),
				   const char *code, const char *source, const char *layout)
{
	unsigned int rounds = max(batch_pages / max(s->pages, 4U), 1U);
	struct allocations allocations = { .task = current };
	u64 least = U64_MAX, clock = U64_MAX;
	int ret;

	/* Every MR has been used once, as on a connection that has been up for a while. */
	for (int i = 0; i < MRS; i++) {
		ret = round(s, false);
		if (ret < 0)
			return ret;
	}

	s->chain_length = 0;
	ret = register_trace_kmalloc(count_kmalloc, &allocations);
	if (ret)
		return ret;
	round(s, true);
	unregister_trace_kmalloc(count_kmalloc, &allocations);
	tracepoint_synchronize_unregister();

	for (unsigned int batch = 0; batch < batches; batch++) {
		u64 before = ktime_get_ns(), start = ktime_get_ns();

		for (unsigned int i = 0; i < rounds; i++)
			round(s, false);
		least = min(least, ktime_get_ns() - start);
		clock = min(clock, start - before);
		cond_resched();
	}
	pr_info("%s %s %s %s %u %s %llu %u %u %zu\n", device, code,
		s->dir == DMA_FROM_DEVICE ? "read" : "write", source, s->pages, layout,
		div_u64(least - min(clock, least), rounds), s->chain_length, allocations.count,
		allocations.bytes);
	return 0;
}

static int measure_layout(struct shape *s, struct page **pages, unsigned int count,
			  const char *layout)
{
	int ret = 0;

	s->pages = count;
	sg_init_table(s->sg, count);
	for (unsigned int i = 0; i < count; i++) {
		sg_set_page(&s->sg[i], pages[i], PAGE_SIZE, 0);
		bvec_set_page(&s->bvecs[i], pages[i], PAGE_SIZE, 0);
	}
	for (s->dir = DMA_TO_DEVICE; s->dir <= DMA_FROM_DEVICE && !ret; s->dir++)
		ret = measure(s, c_sg, "c", "sg", layout) ?:
		      measure(s, rust_sg, "rust", "sg", layout) ?:
		      measure(s, c_bvec, "c", "bvec", layout) ?:
		      measure(s, rust_bvec, "rust", "bvec", layout);
	return ret;
}

static int measure_separate(struct shape *s, struct page **pages)
{
	static const unsigned int counts[] = { 1, 2, 16, 256, MAX_PAGES };
	int ret = 0, have;

	/* The first page of each pair, so that no two are adjacent. */
	for (have = 0; have < MAX_PAGES; have++) {
		pages[have] = alloc_pages(GFP_KERNEL, 1);
		if (!pages[have]) {
			ret = -ENOMEM;
			break;
		}
	}
	for (int i = 0; i < ARRAY_SIZE(counts) && !ret; i++)
		ret = measure_layout(s, pages, counts[i], "separate");
	while (have--)
		__free_pages(pages[have], 1);
	return ret;
}

static int measure_adjacent(struct shape *s, struct page **pages)
{
	struct page *run = alloc_pages(GFP_KERNEL, ADJACENT_ORDER);
	int ret;

	if (!run)
		return -ENOMEM;
	for (int i = 0; i < 1 << ADJACENT_ORDER; i++)
		pages[i] = run + i;
	ret = measure_layout(s, pages, 1 << ADJACENT_ORDER, "adjacent");
	__free_pages(run, ADJACENT_ORDER);
	return ret;
}

/* What one MR of the deepest kind that a QP gets takes from kmalloc(). */
static int measure_mr(struct ib_qp *qp)
{
	struct allocations allocations = { .task = current };
	LIST_HEAD(pool);
	int ret = register_trace_kmalloc(count_kmalloc, &allocations);

	if (ret)
		return ret;
	ret = rs_ib_mr_pool_init(qp, &pool, 1, IB_MR_TYPE_MEM_REG, MR_DEPTH, 0);
	unregister_trace_kmalloc(count_kmalloc, &allocations);
	tracepoint_synchronize_unregister();
	rs_ib_mr_pool_destroy(qp, &pool);
	pr_info("%s rust read mr %u none 0 0 %u %zu\n", device, MR_DEPTH, allocations.count,
		allocations.bytes);
	return ret;
}

static int measure_qp(struct ib_qp *qp)
{
	struct page **pages __free(kfree) = kcalloc(MAX_PAGES, sizeof(*pages), GFP_KERNEL);
	struct scatterlist *sg __free(kfree) = kcalloc(MAX_PAGES, sizeof(*sg), GFP_KERNEL);
	struct bio_vec *bvecs __free(kfree) = kcalloc(MAX_PAGES, sizeof(*bvecs), GFP_KERNEL);
	struct shape s = { .qp = qp, .sg = sg, .bvecs = bvecs, .dir = DMA_FROM_DEVICE };
	int ret = 0;

	if (!pages || !sg || !bvecs)
		return -ENOMEM;
	if (!list_empty(&qp->rdma_mrs))
		ret = measure(&s, c_pool, "c", "pool", "none") ?:
		      measure(&s, rust_pool, "rust", "pool", "none") ?: measure_mr(qp);
	return ret ?: measure_separate(&s, pages) ?: measure_adjacent(&s, pages);
}

static int measure_device(struct ib_device *dev)
{
	struct ib_qp_init_attr attr = {
		.cap = { .max_send_wr = 1, .max_recv_wr = 1, .max_recv_sge = 1,
			 .max_send_sge = MAX_SEND_SGE, .max_rdma_ctxs = MRS },
		.sq_sig_type = IB_SIGNAL_REQ_WR,
		.qp_type = IB_QPT_RC,
		.port_num = 1,
	};
	struct ib_pd *pd = ib_alloc_pd(dev, 0);
	struct ib_cq *cq;
	struct ib_qp *qp;
	int ret;

	if (IS_ERR(pd))
		return PTR_ERR(pd);
	cq = ib_alloc_cq(dev, NULL, 64, 0, IB_POLL_DIRECT);
	ret = PTR_ERR_OR_ZERO(cq);
	if (ret)
		goto free_pd;
	attr.send_cq = cq;
	attr.recv_cq = cq;
	qp = ib_create_qp(pd, &attr);
	ret = PTR_ERR_OR_ZERO(qp);
	if (ret)
		goto free_cq;

	ret = measure_qp(qp);

	ib_destroy_qp(qp);
free_cq:
	ib_free_cq(cq);
free_pd:
	ib_dealloc_pd(pd);
	return ret;
}

static int result = -ENODEV;

static int add_device(struct ib_device *dev)
{
	if (!strcmp(dev_name(&dev->dev), device))
		result = measure_device(dev);
	return -EOPNOTSUPP;
}

static struct ib_client client = { .name = "rdma_rw_bench", .add = add_device,
				   .no_kverbs_req = true };

static int __init bench_init(void)
{
	int ret = ib_register_client(&client);

	if (ret)
		return ret;
	ib_unregister_client(&client);
	return result;
}

static void __exit bench_exit(void)
{
}

module_init(bench_init);
module_exit(bench_exit);
MODULE_DESCRIPTION("Measures the RDMA READ/WRITE API of ib_core and of rdma_rw_rs");
MODULE_LICENSE("GPL v2");
