// SPDX-License-Identifier: GPL-2.0

#include <linux/bvec.h>
#include <linux/dma-map-ops.h>
#include <linux/dma-mapping.h>
#include <linux/fs_struct.h>
#include <linux/iommu-dma.h>
#include <linux/iommu.h>
#include <linux/local_lock.h>
#include <linux/memremap.h>
#include <linux/module.h>
#include <linux/nsproxy.h>
#include <linux/ratelimit.h>
#include <linux/sched/mm.h>
#include <linux/slab.h>

#include "shims.h"

/* Those on every I/O's path are notrace, like the inline functions that they stand for. */

notrace unsigned long rs_shim_spin_lock_irqsave(spinlock_t *lock)
{
	unsigned long flags;

	spin_lock_irqsave(lock, flags);
	return flags;
}

notrace void rs_shim_spin_unlock_irqrestore(spinlock_t *lock, unsigned long flags)
{
	spin_unlock_irqrestore(lock, flags);
}

void rs_shim_list_del(struct list_head *entry)
{
	list_del(entry);
}

void rs_shim_list_add_tail(struct list_head *entry, struct list_head *head)
{
	list_add_tail(entry, head);
}

bool rs_shim_may_warn(void)
{
	static DEFINE_RATELIMIT_STATE(state, DEFAULT_RATELIMIT_INTERVAL, DEFAULT_RATELIMIT_BURST);

	return ___ratelimit(&state, KBUILD_MODNAME);
}

struct proc_dir_entry *rs_shim_proc_mkdir(const char *path)
{
	return proc_mkdir(path, NULL);
}

bool rs_shim_proc_create(const char *name, struct proc_dir_entry *directory,
			 int (*show)(struct seq_file *file, void *unused))
{
	return proc_create_single(name, 0444, directory, show);
}

void rs_shim_proc_remove(struct proc_dir_entry *entry)
{
	proc_remove(entry);
}

struct page *rs_shim_zero_page(void)
{
	return ZERO_PAGE(0);
}

u64 rs_shim_page_to_virt(struct page *page)
{
	return (uintptr_t)page_address(page);
}

u64 rs_shim_page_to_phys(struct page *page)
{
	return page_to_phys(page);
}

bool rs_shim_is_pci_p2pdma_page(struct page *page)
{
	return is_pci_p2pdma_page(page);
}

notrace enum rs_dma_route rs_shim_dma_route(struct device *dev)
{
	struct iommu_domain *domain;

	if (!dev_dma_skip_sync(dev))
		return RS_DMA_OTHER;
	if (!use_dma_iommu(dev))
		return get_dma_ops(dev) ? RS_DMA_OTHER : RS_DMA_DIRECT;
	domain = iommu_get_domain_for_dev(dev);
	return domain && domain->type == IOMMU_DOMAIN_DMA ? RS_DMA_STRICT_IOMMU : RS_DMA_OTHER;
}

bool rs_shim_dev_is_dma_coherent(struct device *dev)
{
	return dev_is_dma_coherent(dev);
}

void rs_shim_dma_sync_single(struct device *dev, u64 addr, u32 size, enum dma_data_direction dir,
			     bool for_cpu)
{
	if (for_cpu)
		dma_sync_single_for_cpu(dev, addr, size, dir);
	else
		dma_sync_single_for_device(dev, addr, size, dir);
}

void rs_shim_dma_sync_sg(struct device *dev, struct scatterlist *sg, u32 nents,
			 enum dma_data_direction dir, bool for_cpu)
{
	if (for_cpu)
		dma_sync_sg_for_cpu(dev, sg, nents, dir);
	else
		dma_sync_sg_for_device(dev, sg, nents, dir);
}

void *rs_shim_kvmalloc(size_t size)
{
	return kvmalloc(size, GFP_KERNEL | __GFP_NOWARN);
}

void rs_shim_sg_set_buf(struct scatterlist *sg, const void *bytes, unsigned int size)
{
	sg_set_buf(sg, bytes, size);
}

void rs_shim_bvec_set_virt(struct bio_vec *bvec, void *bytes, unsigned int size)
{
	bvec_set_virt(bvec, bytes, size);
}

/* NULL for memory that the CPU cannot address as it is, or that only some devices can. */
void *rs_shim_bvec_virt(const struct bio_vec *bvec)
{
	if (PageHighMem(bvec->bv_page) || is_pci_p2pdma_page(bvec->bv_page))
		return NULL;
	return page_address(bvec->bv_page) + bvec->bv_offset;
}

#ifdef CONFIG_BLOCK
struct file *rs_shim_bdev_open(const char *path, bool writable, void *holder)
{
	blk_mode_t mode = BLK_OPEN_READ | (writable ? BLK_OPEN_WRITE : 0);

	/* From Linux 7.3 on, a kernel thread has no files of its own. */
#ifdef scoped_with_init_fs
	if (current->flags & PF_KTHREAD) {
		scoped_with_init_fs()
			return bdev_file_open_by_path(path, mode, holder, NULL);
	}
#endif
	return bdev_file_open_by_path(path, mode, holder, NULL);
}

struct rs_bdev_limits rs_shim_bdev_limits(struct block_device *bdev)
{
	return (struct rs_bdev_limits){
		.bytes = bdev_nr_bytes(bdev),
		.block_size = bdev_logical_block_size(bdev),
		.can_discard = bdev_max_discard_sectors(bdev),
		.is_zoned = bdev_is_zoned(bdev),
	};
}
#endif

void rs_shim_synchronize_rcu_tasks(void)
{
	synchronize_rcu_tasks();
}

/* NULL for an exiting task, which has left its namespaces. */
struct net *rs_shim_current_net(void)
{
	return current->nsproxy ? current->nsproxy->net_ns : NULL;
}

void rs_shim_get_net(struct net *net)
{
	get_net(net);
}

void rs_shim_put_net(struct net *net)
{
	put_net(net);
}

bool rs_shim_net_binds_v6_only(struct net *net)
{
#if IS_ENABLED(CONFIG_IPV6)
	return READ_ONCE(net->ipv6.sysctl.bindv6only);
#else
	return false;
#endif
}

void rs_shim_sleeper_wake(struct rs_sleeper *sleeper)
{
	rcuwait_wake_up(&sleeper->wait);
}

static void sleeper_timer(struct timer_list *timer)
{
	rs_shim_sleeper_wake(container_of(timer, struct rs_sleeper, timer));
}

void rs_shim_sleeper_init(struct rs_sleeper *sleeper)
{
	rcuwait_init(&sleeper->wait);
	timer_setup(&sleeper->timer, sleeper_timer, 0);
}

void rs_shim_sleeper_prepare(struct rs_sleeper *sleeper, unsigned long timeout)
{
	prepare_to_rcuwait(&sleeper->wait);
	/* Its barrier keeps a timer that is seen as pending from missing the task. */
	set_current_state(TASK_INTERRUPTIBLE);
	timer_reduce(&sleeper->timer, jiffies + timeout);
}

void rs_shim_sleeper_leave(struct rs_sleeper *sleeper)
{
	finish_rcuwait(&sleeper->wait);
}

unsigned int rs_shim_memalloc_noio_save(void)
{
	return memalloc_noio_save();
}

void rs_shim_memalloc_noio_restore(unsigned int flags)
{
	memalloc_noio_restore(flags);
}

struct workqueue_struct *rs_shim_alloc_workqueue(const char *name, bool prompt)
{
	unsigned int flags = prompt ? WQ_PERCPU | WQ_HIGHPRI : WQ_UNBOUND;

	return alloc_workqueue("%s", flags | WQ_MEM_RECLAIM, 0, name);
}

void rs_shim_module_get(void)
{
	__module_get(THIS_MODULE);
}

void rs_shim_module_put(void)
{
	module_put(THIS_MODULE);
}

/* Per-CPU stacks for block.rs, since Rust has no per-CPU variables yet. */

struct stack {
	void **top;
	size_t depth;
};

struct stacks {
	local_lock_t lock;	/* keeps tasks and interrupts away from this CPU's stacks */
	struct stack stack[RS_STACKS];
};

static DEFINE_PER_CPU(struct stacks, stacks) = { .lock = INIT_LOCAL_LOCK(lock) };

static __always_inline void *pop(struct stack *s)
{
	void **top = s->top;

	if (top) {
		s->top = *top;
		s->depth--;
	}
	return top;
}

notrace void *rs_shim_stack_pop(size_t stack)
{
	guard(local_lock_irqsave)(&stacks.lock);
	return pop(this_cpu_ptr(stacks.stack + stack));
}

notrace bool rs_shim_stack_push(size_t stack, void *memory, size_t max_depth)
{
	struct stack *s;

	guard(local_lock_irqsave)(&stacks.lock);
	s = this_cpu_ptr(stacks.stack + stack);
	if (s->depth >= max_depth)
		return false;
	*(void **)memory = s->top;
	s->top = memory;
	s->depth++;
	return true;
}

/* A full stack of each kind, on its way from a CPU that frees to one that allocates. */
static struct stack depot[RS_STACKS];
static DEFINE_SPINLOCK(depot_lock);

bool rs_shim_stack_trade(size_t stack, bool give)
{
	struct stack *s;

	/* Only a hint: swapping any two stacks does no harm. */
	if (!data_race(depot[stack].top) != give)
		return false;
	guard(local_lock_irqsave)(&stacks.lock);
	guard(spinlock)(&depot_lock);
	s = this_cpu_ptr(stacks.stack + stack);
	swap(*s, depot[stack]);
	return true;
}

void *rs_shim_stack_pop_any(size_t stack)
{
	void *top = pop(depot + stack);
	int cpu;

	for_each_possible_cpu(cpu)
		top = top ?: pop(per_cpu_ptr(stacks.stack + stack, cpu));
	return top;
}

size_t rs_shim_stack_depth_sum(size_t stack)
{
	/* Only for statistics, so a stale depth will do. */
	size_t sum = data_race(depot[stack].depth);
	int cpu;

	for_each_possible_cpu(cpu) {
		/* The same. */
		sum += data_race(per_cpu_ptr(stacks.stack + stack, cpu)->depth);
	}
	return sum;
}
