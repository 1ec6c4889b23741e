// SPDX-License-Identifier: GPL-2.0
/*
 * Plays a C consumer on an adapter: init, post and destroy through ib_core's exports and the
 * library's, with real DMA mappings. Loading it logs a line for each profile and shape.
 */
#define pr_fmt(fmt) "bench: " fmt
#define RDMA_RW_RS_NO_REBIND

#include <linux/iommu.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/platform_device.h>
#include <linux/timekeeping.h>
#include <rdma_rw_rs.h>
#include <trace/events/kmem.h>

#include "null_device.h"
#include "steps.h"

#define IN_FLIGHT	8
#define MAX_BYTES	(10 * SZ_1M)
#define MAX_PAGES	(MAX_BYTES / PAGE_SIZE)
#define ADJACENT_ORDER	get_order(SZ_1M)
#define BATCHES		3
/* The contexts in a batch that counts events, and the most in one that is timed. */
#define CONTEXTS	256
#define REMOTE_ADDR	0x10000
#define NFS_OFFSET	1000

#define API(rust, name)	((rust) ? rs_##name : name)

static char *pci;
module_param(pci, charp, 0);
MODULE_PARM_DESC(pci, "A PCI function without a driver to map for; by default DMA is direct");

static unsigned int batch_pages = 128;
module_param(batch_pages, uint, 0);
MODULE_PARM_DESC(batch_pages, "About how many pages one batch prepares");

static unsigned int only_bytes;
module_param(only_bytes, uint, 0);
MODULE_PARM_DESC(only_bytes, "Measure only the shapes of this size");

static unsigned int counted_bytes = SZ_16K;
module_param(counted_bytes, uint, 0);
MODULE_PARM_DESC(counted_bytes, "Count allocations and waits for separate pages of this size");

static bool by_function;
module_param(by_function, bool, 0);
MODULE_PARM_DESC(by_function, "Log each function's instructions in 8 contexts, for a few shapes");

static bool two_cpus;
module_param(two_cpus, bool, 0);
MODULE_PARM_DESC(two_cpus, "With by_function, destroy contexts on another CPU than made them");

static const struct null_profile profiles[] = {
	{ "30-sges", false, 30, 30, 0, 256 },
	{ "sgl-rd-3", false, 30, 30, 3, 256 },
	{ "4-sges", false, 4, 4, 0, 256 },
	{ "iwarp", true, 17, 1, 0, 128 },
};

enum layout { SEPARATE, ADJACENT, OFFSET };
static const char *const layout_names[] = { "separate", "adjacent", "offset" };

static const struct shape {
	enum layout layout;
	u32 bytes;
} shapes[] = {
	{ SEPARATE, 512 }, { SEPARATE, SZ_4K }, { SEPARATE, SZ_8K }, { SEPARATE, SZ_16K },
	{ SEPARATE, SZ_128K }, { SEPARATE, SZ_1M }, { SEPARATE, MAX_BYTES },
	{ ADJACENT, SZ_8K }, { ADJACENT, SZ_16K }, { ADJACENT, SZ_128K }, { ADJACENT, SZ_1M },
	{ OFFSET, SZ_4K }, { OFFSET, SZ_8K }, { OFFSET, SZ_16K }, { OFFSET, SZ_128K },
	{ OFFSET, SZ_1M },
};

struct bench {
	const struct null_profile *profile;
	struct device *dma;
	struct ib_qp *qp;
	struct page *separate[MAX_PAGES];
	struct page *adjacent;

	enum layout layout;
	u32 bytes;
	u32 entries;
	enum dma_data_direction dir;
	struct ib_cqe cqe;
	struct rdma_rw_ctx ctx[IN_FLIGHT];
	struct bio_vec bvecs[MAX_PAGES];
	/* ib_core maps a scatterlist in place, so each context has its own. */
	struct scatterlist sg[IN_FLIGHT][MAX_PAGES];
};

/* Follows a chain through the bvecs, to see that it names exactly their bytes. */
struct check {
	const struct bench *b;
	struct bvec_iter iter;
	const struct null_mr *mr;
	u32 key;
};

static bool check_sge(struct check *c, const struct ib_sge *sge)
{
	struct iommu_domain *domain = iommu_get_domain_for_dev(c->b->dma);
	const struct null_mr *mr = c->mr;

	if (sge->length > c->iter.bi_size ||
	    sge->lkey != (mr ? c->key : c->b->qp->pd->local_dma_lkey) ||
	    (mr && (sge->addr != mr->ib.iova || sge->length != mr->ib.length)))
		return false;
	for (u32 done = 0, len; done < sge->length; done += len) {
		struct bio_vec bv = bvec_iter_bvec(c->b->bvecs, c->iter);
		u64 addr = sge->addr + done;

		if (mr)
			addr = mr->page[PFN_DOWN(addr) - PFN_DOWN(sge->addr)] + offset_in_page(addr);
		if ((domain ? iommu_iova_to_phys(domain, addr) : addr) != bvec_phys(&bv))
			return false;
		len = min(bv.bv_len, sge->length - done);
		bvec_iter_advance(c->b->bvecs, &c->iter, len);
	}
	return true;
}

/* Returns the length of the chain that was posted last, or -EFAULT if it is wrong. */
static int check_chain(const struct bench *b)
{
	const struct ib_send_wr *wr = container_of(b->qp, struct null_qp, ib)->last_chain;
	struct check c = { .b = b, .iter.bi_size = b->bytes };
	int wrs = 0;

	for (; wr; wr = wr->next, wrs++) {
		if (wr->opcode == IB_WR_REG_MR) {
			c.mr = container_of(reg_wr(wr)->mr, struct null_mr, ib);
			c.key = reg_wr(wr)->key;
		} else if (wr->opcode != IB_WR_LOCAL_INV) {
			if (rdma_wr(wr)->remote_addr != REMOTE_ADDR + b->bytes - c.iter.bi_size ||
			    (wr->opcode == IB_WR_RDMA_WRITE) != (b->dir == DMA_TO_DEVICE))
				return -EFAULT;
			for (int i = 0; i < wr->num_sge; i++)
				if (!check_sge(&c, &wr->sg_list[i]))
					return -EFAULT;
		}
	}
	return c.iter.bi_size ? -EFAULT : wrs;
}

/* What play() does between posting its contexts and destroying them. */
enum interlude { NOTHING, CHECK, MOVE, MOVE_UNCOUNTED };

static noinline int interlude(struct bench *b, enum interlude what)
{
	int ret;

	if (what == CHECK)
		return check_chain(b);
	if (what == MOVE_UNCOUNTED)
		steps_pause();
	ret = set_cpus_allowed_ptr(current, cpumask_of(two_cpus));
	if (what == MOVE_UNCOUNTED)
		steps_resume();
	return ret;
}

/*
 * Takes IN_FLIGHT contexts through their life. Inlined, so that the calls are direct, as a
 * consumer makes them. With CHECK it returns what check_chain() makes of the last.
 */
static __always_inline int play(struct bench *b, enum interlude what, bool rust, bool bvec)
{
	struct bvec_iter iter = { .bi_size = b->bytes };
	struct ib_qp *qp = b->qp;
	int i, ret = 0;

	for (i = 0; i < IN_FLIGHT; i++) {
		if (bvec)
			ret = API(rust, rdma_rw_ctx_init_bvec)(&b->ctx[i], qp, 1, b->bvecs,
							       b->entries, iter, REMOTE_ADDR, 1,
							       b->dir);
		else
			ret = API(rust, rdma_rw_ctx_init)(&b->ctx[i], qp, 1, b->sg[i], b->entries,
							  0, REMOTE_ADDR, 1, b->dir);
		if (ret < 0)
			break;
		API(rust, rdma_rw_ctx_post)(&b->ctx[i], qp, 1, &b->cqe, NULL);
	}
	if (unlikely(what) && ret >= 0)
		ret = interlude(b, what);
	while (i--) {
		if (bvec)
			API(rust, rdma_rw_ctx_destroy_bvec)(&b->ctx[i], qp, 1, b->bvecs, b->entries,
							    b->dir);
		else
			API(rust, rdma_rw_ctx_destroy)(&b->ctx[i], qp, 1, b->sg[i], b->entries,
						       b->dir);
	}
	return ret;
}

static noinline int c_sg(struct bench *b, enum interlude what)
{
	return play(b, what, false, false);
}

static noinline int c_bvec(struct bench *b, enum interlude what)
{
	return play(b, what, false, true);
}

static noinline int rust_sg(struct bench *b, enum interlude what)
{
	return play(b, what, true, false);
}

static noinline int rust_bvec(struct bench *b, enum interlude what)
{
	return play(b, what, true, true);
}

typedef int round_t(struct bench *b, enum interlude what);

struct events {
	struct task_struct *task;
	int allocations;
	int waits;
};

static void count_kmalloc(void *data, unsigned long call_site, const void *ptr, size_t requested,
			  size_t allocated, gfp_t flags, int node)
{
	struct events *events = data;

	events->allocations += in_task() && current == events->task;
}

/* The Intel IOMMU's driver waits for each invalidation that it submits. */
static void count_wait(void *data, void *iommu, u64 qw0, u64 qw1, u64 qw2, u64 qw3)
{
	struct events *events = data;

	events->waits++;
}

static void find_qi_submit(struct tracepoint *tracepoint, void *found)
{
	if (!strcmp(tracepoint->name, "qi_submit"))
		*(struct tracepoint **)found = tracepoint;
}

static int count_events(struct bench *b, round_t *round, struct events *events)
{
	struct tracepoint *qi_submit = NULL;
	int ret;

	for_each_kernel_tracepoint(find_qi_submit, &qi_submit);
	if (!qi_submit)
		return -EOPNOTSUPP;
	*events = (struct events){ .task = current };
	ret = tracepoint_probe_register(qi_submit, count_wait, events);
	if (ret)
		return ret;
	ret = register_trace_kmalloc(count_kmalloc, events);
	if (!ret) {
		for (int i = 0; i < CONTEXTS / IN_FLIGHT; i++)
			round(b, NOTHING);
		WRITE_ONCE(events->task, NULL);
		unregister_trace_kmalloc(count_kmalloc, events);
	}
	tracepoint_probe_unregister(qi_submit, count_wait, events);
	tracepoint_synchronize_unregister();
	return ret;
}

/* A WRITE as on RoCE, and a READ as on iWARP. */
static bool is_profiled(const struct bench *b)
{
	bool shape = b->layout == OFFSET ? b->bytes == SZ_16K :
		     b->layout == SEPARATE && (b->bytes == SZ_4K || b->bytes == SZ_128K);

	return shape && (b->dir == DMA_TO_DEVICE ? b->profile == profiles : b->profile->iwarp);
}

static int profile(struct bench *b, round_t *round, const char *label)
{
	int ret = 0;

	/* Enough for the caches of blocks, slabs and I/O addresses to settle. */
	for (int i = 0; i < CONTEXTS / IN_FLIGHT + 4 && ret >= 0; i++)
		ret = set_cpus_allowed_ptr(current, cpumask_of(0)) ?: round(b, MOVE);
	if (ret >= 0)
		ret = set_cpus_allowed_ptr(current, cpumask_of(0)) ?: steps_open();
	if (ret < 0)
		return ret;
	steps_resume();
	ret = round(b, MOVE_UNCOUNTED);
	steps_pause();
	return steps_close(label) ?: ret;
}

/* Inlined, so that the timed loop has no indirect call. */
static __always_inline int measure(struct bench *b, round_t *round,
				   const char *code, const char *source)
{
	u32 rounds = clamp(batch_pages / b->entries, IN_FLIGHT, CONTEXTS) / IN_FLIGHT;
	const char *dir = b->dir == DMA_FROM_DEVICE ? "read" : "write";
	struct events events = { .allocations = -1, .waits = -1 };
	u64 least = U64_MAX, clock = U64_MAX;
	int wrs, ret;

	if (by_function) {
		char label[64];

		snprintf(label, sizeof(label), "%s %s %s %s %u %s", b->profile->name, code, dir,
			 source, b->bytes, layout_names[b->layout]);
		return is_profiled(b) ? profile(b, round, label) : 0;
	}
	wrs = round(b, CHECK);
	ret = min(wrs, 0);
	/* ib_core refuses a list that an IOMMU merges into more pages than an MR holds. */
	if (ret == -EINVAL && pci && !strcmp(code, "c") && b->entries > b->profile->mr_depth)
		return 0;
	for (int batch = 0; batch < BATCHES && ret >= 0; batch++) {
		u64 before = ktime_get_ns(), start = ktime_get_ns();

		for (u32 i = 0; i < rounds && ret >= 0; i++)
			ret = round(b, NOTHING);
		least = min(least, ktime_get_ns() - start);
		clock = min(clock, start - before);
		cond_resched();
	}
	if (ret >= 0 && b->bytes == counted_bytes && b->layout == SEPARATE)
		ret = count_events(b, round, &events);
	if (ret < 0) {
		pr_err("error %d: %s %s %s %s %u %s\n", ret, b->profile->name, code, dir, source,
		       b->bytes, layout_names[b->layout]);
		return ret;
	}
	pr_info("%s %s %s %s %u %s %llu %d %d %d\n", b->profile->name, code, dir, source, b->bytes,
		layout_names[b->layout], div_u64(least - min(clock, least), rounds * IN_FLIGHT),
		wrs, events.allocations, events.waits);
	return 0;
}

static int measure_shape(struct bench *b, const struct shape *shape)
{
	u32 offset = shape->layout == OFFSET ? NFS_OFFSET : 0, left = shape->bytes;
	int ret = 0;

	b->layout = shape->layout;
	b->bytes = shape->bytes;
	b->entries = DIV_ROUND_UP(offset + left, PAGE_SIZE);
	for (int i = 0; i < IN_FLIGHT; i++)
		sg_init_table(b->sg[i], b->entries);
	for (u32 n = 0; n < b->entries; n++, offset = 0) {
		struct page *page = b->layout == ADJACENT ? b->adjacent + n : b->separate[n];
		u32 len = min_t(u32, left, PAGE_SIZE - offset);

		bvec_set_page(&b->bvecs[n], page, len, offset);
		for (int i = 0; i < IN_FLIGHT; i++)
			sg_set_page(&b->sg[i][n], page, len, offset);
		left -= len;
	}
	for (b->dir = DMA_TO_DEVICE; b->dir <= DMA_FROM_DEVICE && !ret; b->dir++)
		ret = measure(b, c_sg, "c", "sg") ?: measure(b, rust_sg, "rust", "sg") ?:
		      measure(b, c_bvec, "c", "bvec") ?: measure(b, rust_bvec, "rust", "bvec");
	return ret;
}

static int measure_qp(struct bench *b)
{
	int ret = 0;

	for (const struct shape *s = shapes; s < shapes + ARRAY_SIZE(shapes) && !ret; s++)
		if (!only_bytes || s->bytes == only_bytes)
			ret = measure_shape(b, s);
	return ret;
}

static int measure_device(struct bench *b, struct ib_device *dev)
{
	struct ib_qp_init_attr attr = {
		.cap.max_send_sge = b->profile->max_send_sge,
		.cap.max_rdma_ctxs = IN_FLIGHT * DIV_ROUND_UP(MAX_PAGES, b->profile->mr_depth),
		.sq_sig_type = IB_SIGNAL_REQ_WR,
		.qp_type = IB_QPT_RC,
		.port_num = 1,
	};
	struct ib_pd *pd = ib_alloc_pd(dev, 0);
	struct ib_cq *cq;
	int ret;

	if (IS_ERR(pd))
		return PTR_ERR(pd);
	cq = ib_alloc_cq(dev, NULL, 64, 0, IB_POLL_DIRECT);
	ret = PTR_ERR_OR_ZERO(cq);
	if (ret)
		goto free_pd;
	attr.send_cq = cq;
	attr.recv_cq = cq;
	b->qp = ib_create_qp(pd, &attr);
	ret = PTR_ERR_OR_ZERO(b->qp);
	if (ret)
		goto free_cq;

	ret = measure_qp(b);

	ib_destroy_qp(b->qp);
free_cq:
	ib_free_cq(cq);
free_pd:
	ib_dealloc_pd(pd);
	return ret;
}

static int measure_profiles(struct bench *b)
{
	int ret = dma_set_mask_and_coherent(b->dma, DMA_BIT_MASK(64));

	dma_set_max_seg_size(b->dma, SZ_2G);
	for (int i = 0; i < ARRAY_SIZE(profiles) && !ret; i++) {
		struct ib_device *dev = null_device_create(&profiles[i], b->dma);

		if (IS_ERR(dev))
			return PTR_ERR(dev);
		b->profile = &profiles[i];
		ret = measure_device(b, dev);
		null_device_destroy(dev);
	}
	return ret;
}

static int measure_dma(struct device *dma)
{
	struct bench *b __free(kvfree) = kvzalloc(sizeof(*b), GFP_KERNEL);
	int have, ret = -ENOMEM;

	if (!b)
		return -ENOMEM;
	b->dma = dma;
	b->adjacent = alloc_pages(GFP_KERNEL, ADJACENT_ORDER);
	if (!b->adjacent)
		return -ENOMEM;
	/* The first page of each pair, so that no two are adjacent. */
	for (have = 0; have < MAX_PAGES; have++) {
		b->separate[have] = alloc_pages(GFP_KERNEL, 1);
		if (!b->separate[have])
			break;
	}
	if (have == MAX_PAGES)
		ret = measure_profiles(b);
	while (have--)
		__free_pages(b->separate[have], 1);
	__free_pages(b->adjacent, ADJACENT_ORDER);
	return ret;
}

static int __init bench_init(void)
{
	struct platform_device *platform;
	struct device *function;
	int ret;

	if (pci) {
		function = bus_find_device_by_name(&pci_bus_type, NULL, pci);
		ret = function && !function->driver ? measure_dma(function) : -ENODEV;
		put_device(function);
		return ret;
	}
	platform = platform_device_register_simple(KBUILD_MODNAME, PLATFORM_DEVID_AUTO, NULL, 0);
	if (IS_ERR(platform))
		return PTR_ERR(platform);
	ret = measure_dma(&platform->dev);
	platform_device_unregister(platform);
	return ret;
}

static void __exit bench_exit(void)
{
}

module_init(bench_init);
module_exit(bench_exit);
MODULE_DESCRIPTION("Measures the RDMA READ/WRITE API of ib_core and of rdma_rw_rs with real DMA");
MODULE_LICENSE("GPL v2");
